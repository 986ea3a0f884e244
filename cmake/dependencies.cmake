# Arrow sets this too late for a first configuration, whose flags would then miss the caches of a second.
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
find_package(Torch 2.10 REQUIRED)

# Found by their headers, so that the engine builds from a plain folder of them.
find_path(FMT_INCLUDE_DIR fmt/format.h REQUIRED)
find_path(JSON_INCLUDE_DIR nlohmann/json.hpp REQUIRED)
add_library(header_only_libraries INTERFACE)
target_include_directories(header_only_libraries SYSTEM INTERFACE ${FMT_INCLUDE_DIR} ${JSON_INCLUDE_DIR})
if(SHARDTUNE_ENGINE_ONLY)
  target_compile_definitions(header_only_libraries INTERFACE FMT_HEADER_ONLY)
else()
  # As headers alone, fmt adds five seconds to each file that uses it.
  find_library(FMT_LIBRARY fmt REQUIRED)
  target_link_libraries(header_only_libraries INTERFACE ${FMT_LIBRARY})
endif()

if(SHARDTUNE_TUNED_KERNELS)
  find_package(dnnl CONFIG REQUIRED)
  find_package(hwy CONFIG REQUIRED)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
endif()

if(NOT SHARDTUNE_ENGINE_ONLY)
  find_package(Arrow CONFIG REQUIRED)
  find_package(CLI11 CONFIG REQUIRED)
  find_package(CURL REQUIRED)
  find_package(OpenSSL REQUIRED COMPONENTS Crypto)
  find_package(utf8proc CONFIG REQUIRED)
  find_package(yaml-cpp CONFIG REQUIRED)
  find_library(ONIGURUMA_LIBRARY onig REQUIRED)
endif()
