shardtune_layer(studio USES train publish serve LINKS absl::strings reproc++ LibArchive::LibArchive)

set(page ${CMAKE_CURRENT_LIST_DIR}/web)
set(embedded ${PROJECT_BINARY_DIR}/generated/page_files.cc)
file(GLOB_RECURSE page_files CONFIGURE_DEPENDS RELATIVE ${page} ${page}/*.html ${page}/*.css ${page}/*.js ${page}/*.svg)
list(TRANSFORM page_files PREPEND ${page}/ OUTPUT_VARIABLE page_paths)
add_custom_command(OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${page} "-DFILES=${page_files}" -DOUTPUT=${embedded}
          -P ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  DEPENDS ${page_paths} ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  VERBATIM)
target_sources(shardtune_studio PRIVATE ${embedded})
