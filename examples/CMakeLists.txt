# A project of its own, built against an installed shardtune. See docs/install.md.
cmake_minimum_required(VERSION 3.25)
project(fine_tune LANGUAGES CXX)

find_package(shardtune 0.1 REQUIRED)

add_executable(fine_tune fine_tune.cc)
target_link_libraries(fine_tune PRIVATE shardtune::shardtune)
