add_library(shardkeep_cli_text STATIC describe.cc key_tree.cc table.cc)
target_link_libraries(shardkeep_cli_text PUBLIC shardkeep_operations PRIVATE shardkeep_warnings)

add_executable(shardkeep_cli
  command.cc commands.cc context.cc main.cc parse.cc progress_bar.cc python.cc urls.cc
  completion.cc cp.cc diff.cc export.cc follow.cc gc.cc import.cc inspect.cc label.cc ls.cc pin.cc
  ping.cc retention.cc rm.cc status.cc sync.cc tag.cc verify.cc web.cc)
set_target_properties(shardkeep_cli PROPERTIES OUTPUT_NAME shardkeep)
target_link_libraries(shardkeep_cli
  PRIVATE shardkeep_cli_text shardkeep_web shardkeep_warnings CLI11::CLI11)
set_source_files_properties(parse.cc PROPERTIES
  COMPILE_DEFINITIONS SHARDKEEP_VERSION="${PROJECT_VERSION}")
# Nothing here is on a data path, and this halves the time to compile it.
target_compile_options(shardkeep_cli PRIVATE -Og)
shardkeep_unite(shardkeep_cli_text shardkeep_cli)
if(NOT SKBUILD)
  install(TARGETS shardkeep_cli)
endif()

shardkeep_test(cli_test SOURCES text_test.cc LIBRARIES shardkeep_cli_text)
