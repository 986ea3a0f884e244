cmake_minimum_required(VERSION 3.25)
project(shardtune VERSION 0.1.0 LANGUAGES C CXX)

option(SHARDTUNE_ENGINE_ONLY "Build only the engine, which needs libtorch and header-only libraries" OFF)
option(SHARDTUNE_TUNED_KERNELS "Build the tuned CPU kernels (oneDNN and Highway)" ON)
option(SHARDTUNE_TESTS "Build the tests and the benchmarks" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/dependencies.cmake)
include(cmake/layer.cmake)

add_subdirectory(src)
if(SHARDTUNE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
