add_library(shardkeep_common STATIC
  box.cc bytes.cc cast.cc codec.cc delta.cc descriptors.cc digest.cc dtype.cc file_writes.cc
  limits.cc listen_address.cc local_plan.cc names.cc numbers.cc parallel.cc piece_cut.cc retained_run.cc
  shard_list.cc status.cc strided.cc text.cc tiling.cc validate.cc zstd_frames.cc)
target_include_directories(shardkeep_common PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(shardkeep_common PUBLIC cxx_std_20)
target_link_libraries(shardkeep_common
  PUBLIC absl::flat_hash_map absl::flat_hash_set absl::inlined_vector absl::statusor absl::strings
         absl::time fmt::fmt Threads::Threads
  PRIVATE $<BUILD_INTERFACE:shardkeep_warnings> OpenSSL::Crypto PkgConfig::xxhash PkgConfig::zstd
          ${CMAKE_DL_LIBS})
shardkeep_unite(shardkeep_common)
# Vectorises the conversion loops.
set_source_files_properties(cast.cc codec.cc delta.cc numbers.cc
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

shardkeep_test(common_test
  SOURCES delta_test.cc geometry_test.cc lru_cache_test.cc values_test.cc LIBRARIES shardkeep_common)
