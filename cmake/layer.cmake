add_library(shardtune_warnings INTERFACE)
target_compile_options(shardtune_warnings INTERFACE -Wall -Wextra -Wshadow -Wno-missing-field-initializers)

# Makes the library shardtune_<name> from the folder src/<name>.
#   USES     the layers below it that it may include
#   LINKS    outside libraries, which its headers do not expose
#   EXCLUDE  a regular expression for sources to leave out
function(shardtune_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "EXCLUDE" "USES;LINKS")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${name}/*.cc ${name}/*.h)
  if(layer_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX ${layer_EXCLUDE})
  endif()
  list(TRANSFORM layer_USES PREPEND shardtune_)
  add_library(shardtune_${name} STATIC ${sources})
  set_target_properties(shardtune_${name} PROPERTIES LINKER_LANGUAGE CXX)
  target_include_directories(shardtune_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(shardtune_${name}
    PUBLIC ${layer_USES} header_only_libraries
    PRIVATE ${layer_LINKS} shardtune_warnings)
endfunction()
