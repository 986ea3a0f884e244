# Each target as a seeded property test. sanitized/ builds the same ones under libFuzzer.
add_library(fuzz_support OBJECT target.cc seeded_main.cc)
target_include_directories(fuzz_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(fuzz_support PUBLIC SHARDTUNE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(fuzz_support PUBLIC shardtune_base shardtune_warnings)

set(parsers recipe safetensors template tokenizer)
set(layers recipe weights text text)
foreach(parser layer IN ZIP_LISTS parsers layers)
  add_executable(${parser}_properties targets/${parser}.cc)
  target_link_libraries(${parser}_properties PRIVATE fuzz_support shardtune_${layer})
  add_test(NAME fuzz.${parser} COMMAND ${parser}_properties)
endforeach()
