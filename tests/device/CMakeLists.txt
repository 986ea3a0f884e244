add_library(cuda_headers INTERFACE)
target_include_directories(cuda_headers SYSTEM INTERFACE
  ${SHARDTUNE_CUDA_HEADERS}/include ${SHARDTUNE_CUDA_HEADERS}/targets/x86_64-linux/include)

# Programs whose GPU is the stand-in. A program's own definitions of the driver take the place of the engine's.
file(GLOB stand_in_sources CONFIGURE_DEPENDS stand_in/*.cc)
add_library(stand_in OBJECT ${stand_in_sources})
set_target_properties(stand_in PROPERTIES UNITY_BUILD ON)
target_include_directories(stand_in PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(stand_in PUBLIC shardtune_step torch PRIVATE shardtune_warnings)

add_executable(device_test device_test.cc)
target_link_libraries(device_test PRIVATE stand_in test_support shardtune_generate shardtune_torch)
gtest_discover_tests(device_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 TEST_PREFIX device.)

add_executable(shardtune_on_stand_in ${PROJECT_SOURCE_DIR}/src/cli/main.cc)
target_link_libraries(shardtune_on_stand_in PRIVATE stand_in shardtune_cli)

file(GLOB parts CONFIGURE_DEPENDS */part.cmake)
foreach(part IN LISTS parts)
  include(${part})
endforeach()
