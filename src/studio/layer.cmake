shardtune_layer(studio USES train publish serve LINKS absl::strings reproc++ LibArchive::LibArchive)

# Adds the function `name` of page_files.h, which gives `files`. They are below `folder`.
function(embed_in_studio name folder files)
  set(embedded ${PROJECT_BINARY_DIR}/generated/${name}.cc)
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/embed.cmake)
  list(TRANSFORM files PREPEND ${folder}/ OUTPUT_VARIABLE paths)
  add_custom_command(OUTPUT ${embedded}
    COMMAND ${CMAKE_COMMAND} -DNAME=${name} -DFOLDER=${folder} "-DFILES=${files}" -DOUTPUT=${embedded} -P ${script}
    DEPENDS ${paths} ${script}
    VERBATIM)
  target_sources(shardtune_studio PRIVATE ${embedded})
endfunction()

set(page ${CMAKE_CURRENT_LIST_DIR}/web)
file(GLOB_RECURSE page_files CONFIGURE_DEPENDS RELATIVE ${page} ${page}/*.html ${page}/*.css ${page}/*.js ${page}/*.svg)
embed_in_studio(page_files ${page} "${page_files}")
embed_in_studio(catalogue_files ${CMAKE_CURRENT_LIST_DIR} catalogue.json)

# The manual is docs/ as GitHub renders it. cmark-gfm leaves out any raw HTML.
find_program(CMARK_GFM cmark-gfm REQUIRED)
file(GLOB documents CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/*.md)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/generated/manual)
set(manual_files)
foreach(document IN LISTS documents)
  cmake_path(GET document STEM stem)
  set(rendered ${PROJECT_BINARY_DIR}/generated/manual/${stem}.html)
  add_custom_command(OUTPUT ${rendered}
    COMMAND ${CMARK_GFM} --extension table ${document} > ${rendered}
    DEPENDS ${document}
    VERBATIM)
  list(APPEND manual_files manual/${stem}.html)
endforeach()
embed_in_studio(manual_files ${PROJECT_BINARY_DIR}/generated "${manual_files}")
