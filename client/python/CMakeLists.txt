find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# STABLE_ABI takes effect in a wheel for Python 3.12 or later.
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  binding/call.cc
  binding/checkpoint.cc
  binding/client.cc
  binding/formats.cc
  binding/gil.cc
  binding/module.cc
  binding/operations.cc
  binding/save_state.cc)
target_link_libraries(_core PRIVATE shardkeep::client shardkeep_operations shardkeep_warnings)
shardkeep_unite(_core)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION shardkeep)
  install(TARGETS shardkeep-server shardkeep_cli RUNTIME DESTINATION shardkeep/_programs)
  install(FILES _shardkeep_launcher.py DESTINATION .)
else()
  # Beside the sources, so that the package imports from the checkout.
  set_target_properties(_core PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/shardkeep")
endif()
