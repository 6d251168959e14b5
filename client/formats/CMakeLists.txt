add_library(shardkeep_formats STATIC
  dcp_sharding.cc format.cc hf_index.cc input_file.cc json.cc key_filter.cc original.cc paths.cc
  portions.cc safetensors.cc weights_name.cc
  import/folder_tree.cc import/import.cc import/key_prefix.cc import/locate.cc
  import/rank_files.cc import/recorder.cc import/safetensors_model.cc import/series.cc
  import/survey.cc
  export/export.cc export/export_plan.cc export/exported_model.cc export/model_choice.cc
  export/model_config.cc export/output_file.cc export/outputs.cc export/quantized.cc
  export/rivals.cc export/selection.cc export/staged_output.cc)
target_link_libraries(shardkeep_formats
  PUBLIC shardkeep::client
  PRIVATE shardkeep_warnings nlohmann_json::nlohmann_json)
shardkeep_unite(shardkeep_formats)

shardkeep_test(formats_test
  SOURCES json_test.cc original_test.cc weights_name_test.cc import/series_test.cc
    export/export_plan_test.cc export/model_config_test.cc export/output_file_test.cc
    export/quantized_test.cc export/staged_output_test.cc
  LIBRARIES shardkeep_formats)
