# The engine.
shardtune_layer(base LINKS Threads::Threads)
if(SHARDTUNE_TUNED_KERNELS)
  shardtune_layer(ops USES base LINKS torch DNNL::dnnl hwy::hwy OpenMP::OpenMP_CXX)
  target_compile_definitions(shardtune_ops PUBLIC SHARDTUNE_TUNED_KERNELS)
  # These instruction sets add nothing that the kernels use to the one below them.
  target_compile_definitions(shardtune_ops PRIVATE "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX10_2)")
  # Packed operands hold bf16 pairs in words typed as float.
  target_compile_options(shardtune_ops PRIVATE -fno-strict-aliasing)
  set_source_files_properties(ops/tuned/update.cc PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
else()
  shardtune_layer(ops USES base LINKS torch EXCLUDE "^ops/tuned/")
endif()
shardtune_layer(unit USES ops)
shardtune_layer(comm USES base LINKS torch)
set_source_files_properties(comm/gloo_group.cc PROPERTIES
  COMPILE_DEFINITIONS USE_C10D_GLOO
  COMPILE_OPTIONS "-isystem;${CMAKE_CURRENT_SOURCE_DIR}/comm/gloo_headers")
shardtune_layer(weights USES ops)
shardtune_layer(shard USES unit comm)
shardtune_layer(model USES unit weights)
shardtune_layer(step USES shard model)

if(SHARDTUNE_ENGINE_ONLY)
  return()
endif()

shardtune_layer(hub USES base LINKS CURL::libcurl OpenSSL::Crypto)
shardtune_layer(text USES base LINKS ${ONIGURUMA_LIBRARY} utf8proc::utf8proc)
shardtune_layer(data USES base text LINKS Arrow::arrow_shared)
shardtune_layer(recipe USES comm data LINKS yaml-cpp::yaml-cpp)
shardtune_layer(generate USES model data)
shardtune_layer(checkpoint USES shard weights hub)
include(export/layer.cmake)
shardtune_layer(eval USES generate)
include(quorum/layer.cmake)
shardtune_layer(job USES eval checkpoint export quorum recipe step)
shardtune_layer(cli USES job LINKS CLI11::CLI11 EXCLUDE "^cli/main.cc")
target_compile_definitions(shardtune_cli PRIVATE SHARDTUNE_VERSION="${PROJECT_VERSION}")

add_executable(shardtune cli/main.cc)
target_link_libraries(shardtune PRIVATE shardtune_cli shardtune_warnings)
