# Installs the C++ client for find_package(shardkeep CONFIG).
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/shardkeep)

install(TARGETS shardkeep_client shardkeep_transport shardkeep_proto shardkeep_common
        EXPORT shardkeep ARCHIVE COMPONENT development)
install(DIRECTORY common/include/ client/include/ TYPE INCLUDE COMPONENT development)
install(EXPORT shardkeep NAMESPACE shardkeep:: FILE shardkeep-targets.cmake
        DESTINATION ${package_dir} COMPONENT development)
write_basic_package_version_file(shardkeep-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/shardkeep-config.cmake ${PROJECT_BINARY_DIR}/shardkeep-config-version.cmake
        DESTINATION ${package_dir} COMPONENT development)
