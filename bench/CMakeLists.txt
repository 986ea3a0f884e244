find_package(benchmark CONFIG REQUIRED)

file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cc)
add_executable(kernel_bench ${kernel_sources})
target_link_libraries(kernel_bench PRIVATE shardtune_ops benchmark::benchmark shardtune_warnings)

add_custom_target(benchmarks DEPENDS shardtune kernel_bench)
