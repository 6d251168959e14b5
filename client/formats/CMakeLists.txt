add_library(shardkeep_formats STATIC
  dcp_sharding.cc export.cc export_plan.cc format.cc hf_index.cc import.cc input_file.cc
  json.cc key_filter.cc model_folder.cc output_file.cc paths.cc safetensors.cc selection.cc staged_output.cc
  portions.cc)
target_link_libraries(shardkeep_formats
  PUBLIC shardkeep::client
  PRIVATE shardkeep_warnings nlohmann_json::nlohmann_json)
shardkeep_unite(shardkeep_formats)

shardkeep_test(formats_test
  SOURCES export_plan_test.cc json_test.cc output_file_test.cc staged_output_test.cc
  LIBRARIES shardkeep_formats)
