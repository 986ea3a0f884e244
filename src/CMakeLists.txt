# The engine, and the parts of it that link libtorch and CUDA, which it loads when they are first needed.
add_library(shardtune_engine SHARED)
add_library(shardtune_torch SHARED)
set(engine_libraries shardtune_engine shardtune_torch)
include(${PROJECT_SOURCE_DIR}/cmake/cuda_kernels.cmake)
if(SHARDTUNE_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ops/gpu/cuda/*.cc comm/cuda/*.cc)
  add_library(shardtune_cuda SHARED ${cuda_sources})
  target_link_libraries(shardtune_cuda PRIVATE shardtune_engine torch torch_cuda ${CMAKE_DL_LIBS})
  add_dependencies(shardtune_torch shardtune_cuda)
  list(APPEND engine_libraries shardtune_cuda)
endif()
foreach(library IN LISTS engine_libraries)
  shardtune_set_up_library(${library})
  target_compile_options(${library} PRIVATE -fno-semantic-interposition)
  target_link_options(${library} PRIVATE LINKER:--no-undefined)
  if(NOT library STREQUAL shardtune_engine)
    # Ahead of the folder of fmt, which may hold another libtorch's headers.
    target_include_directories(${library} SYSTEM PRIVATE ${torch_includes})
  endif()
endforeach()
target_link_libraries(shardtune_engine PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_libraries(shardtune_torch PUBLIC shardtune_engine torch)
# Those who link it need not find the libraries that it links itself.
target_link_options(shardtune_engine INTERFACE LINKER:--allow-shlib-undefined -pthread)
# A later PyTorch may deprecate what the earliest has no other form of.
target_compile_options(shardtune_torch PRIVATE -Wno-error=deprecated-declarations)

shardtune_engine_layer(base)
# Highway includes each tuned source once more for each instruction set. Tests replace the driver and the backends.
shardtune_engine_layer(ops TORCH "/portable/|/gpu/(fused|library)/|/gpu/.*_kernels" ALONE "/tuned/|_driver" EXCLUDE "/cuda/")
shardtune_engine_layer(comm TORCH "/torch/" ALONE "/torch_backend" EXCLUDE "/cuda/")
shardtune_engine_layer(unit)
shardtune_engine_layer(weights)
shardtune_engine_layer(shard)
shardtune_engine_layer(model TORCH "\\.aten\\.cc$")
shardtune_engine_layer(objective)
shardtune_engine_layer(optim)
shardtune_engine_layer(step)

set_source_files_properties(comm/torch/gloo_group.cc PROPERTIES
  COMPILE_DEFINITIONS USE_C10D_GLOO
  COMPILE_OPTIONS "-isystem;${CMAKE_CURRENT_SOURCE_DIR}/comm/torch/gloo_headers")
target_link_libraries(shardtune_engine PRIVATE DNNL::dnnl hwy::hwy OpenMP::OpenMP_CXX)
# These instruction sets add nothing that the kernels use to the one below them.
target_compile_definitions(shardtune_engine PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX10_2)")
# Packed operands hold bf16 pairs in words typed as float.
target_compile_options(shardtune_engine PRIVATE -fno-strict-aliasing)
set_source_files_properties(ops/tuned/update.cc PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

include(${PROJECT_SOURCE_DIR}/cmake/protobuf.cmake)

shardtune_layer(crypto USES base LINKS OpenSSL::Crypto)
shardtune_layer(hub USES crypto LINKS absl::strings CURL::libcurl OpenSSL::Crypto)
shardtune_layer(text USES base LINKS absl::strings ${ONIGURUMA_LIBRARY} utf8proc::utf8proc ALONE "/chat_template")
include(data/layer.cmake)
shardtune_layer(recipe USES comm data LINKS absl::strings yaml-cpp::yaml-cpp)
shardtune_layer(generate USES model data)
shardtune_layer(checkpoint USES shard weights crypto)
include(export/layer.cmake)
include(reward/layer.cmake)
shardtune_layer(eval USES generate reward LINKS absl::strings)
include(quorum/layer.cmake)
shardtune_layer(shadow USES quorum)
shardtune_layer(launch USES recipe quorum)
shardtune_layer(plan USES launch eval checkpoint)
shardtune_messages(tensorboard_messages ${CMAKE_CURRENT_SOURCE_DIR}/run tensorboard)
shardtune_layer(run USES plan export LINKS tensorboard_messages absl::crc32c)
set_source_files_properties(run/tensorboard.cc PROPERTIES COMPILE_DEFINITIONS NDEBUG)
shardtune_layer(infer USES run)
include(report/layer.cmake)
include(serve/layer.cmake)
include(comparison/layer.cmake)
shardtune_layer(train USES infer report shadow)
shardtune_layer(publish USES comparison LINKS absl::strings)
include(studio/layer.cmake)
shardtune_layer(cli USES train publish studio LINKS absl::strings CLI11::CLI11 EXCLUDE "^cli/main.cc")
target_compile_definitions(shardtune_cli PRIVATE SHARDTUNE_VERSION="${PROJECT_VERSION}")
include(api/layer.cmake)

add_executable(shardtune cli/main.cc)
target_link_libraries(shardtune PRIVATE shardtune_cli shardtune_warnings)
# Most of a start goes on looking for symbols, library by library. Without this, some 80 of Abseil's that the program
# never calls come before those that have the symbols.
target_link_options(shardtune PRIVATE LINKER:--as-needed)
add_dependencies(shardtune shardtune_torch)
