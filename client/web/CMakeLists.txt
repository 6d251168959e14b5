file(GLOB page_files CONFIGURE_DEPENDS page/*)
add_custom_command(OUTPUT page_files.cc
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR}/page -DOUTPUT=page_files.cc
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS embed.cmake ${page_files} VERBATIM)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/page_files.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(shardkeep_web STATIC
  file_stream.cc gateway.cc http.cc http_server.cc hub.cc page_api.cc revisions.cc slice_cursor.cc
  ${CMAKE_CURRENT_BINARY_DIR}/page_files.cc)
target_link_libraries(shardkeep_web
  PUBLIC shardkeep_operations
  PRIVATE shardkeep_transport shardkeep_warnings PkgConfig::microhttpd)
shardkeep_unite(shardkeep_web)

shardkeep_test(web_test SOURCES web_test.cc LIBRARIES shardkeep_web)
