shardtune_layer(data USES hub text EXCLUDE "^data/read/arrow/" LINKS absl::strings utf8proc::utf8proc
  LibArchive::LibArchive EXPAT::EXPAT yaml-cpp::yaml-cpp ZLIB::ZLIB zstd::libzstd_shared ${ICONV_LIBRARY})
target_compile_definitions(shardtune_data PRIVATE SHARDTUNE_PARQUET_LIBRARY="libparquet.so.${PARQUET_SO_VERSION}")

# See read/arrow/arrow_library.h. It cannot call into a program, so it has its own copy of the few functions on cells
# that it shares with the other readers. The linker drops the rest of their files.
shardtune_find_sources(arrow_sources data/read/arrow "")
add_library(shardtune_arrow MODULE ${arrow_sources}
  data/read/cells.cc data/read/json_row.cc data/read/table.cc data/text_tools.cc text/tokenizer/unicode.cc)
shardtune_set_up_library(shardtune_arrow)
set_target_properties(shardtune_arrow PROPERTIES UNITY_BUILD_MODE BATCH UNITY_BUILD_BATCH_SIZE 0 CXX_VISIBILITY_PRESET hidden)
target_compile_definitions(shardtune_arrow PRIVATE $<TARGET_PROPERTY:shardtune_data,COMPILE_DEFINITIONS>)
target_compile_options(shardtune_arrow PRIVATE -ffunction-sections -fdata-sections)
target_link_options(shardtune_arrow PRIVATE LINKER:--gc-sections,--no-undefined,--as-needed)
target_link_libraries(shardtune_arrow PRIVATE shardtune_base Arrow::arrow_shared Parquet::parquet_shared utf8proc::utf8proc)
add_dependencies(shardtune_data shardtune_arrow)
