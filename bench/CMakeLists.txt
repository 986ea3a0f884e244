find_package(benchmark CONFIG REQUIRED)

add_executable(kernel_bench kernel_bench.cc)
target_link_libraries(kernel_bench PRIVATE shardtune_ops benchmark::benchmark shardtune_warnings)

add_custom_target(benchmarks DEPENDS shardtune kernel_bench)
