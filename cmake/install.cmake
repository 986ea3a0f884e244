# What `cmake --install` gives: the program, the library with its header and CMake package, and shell completion.
include(CMakePackageConfigHelpers)

# Appends to `found` the project's static libraries that `target` links, however indirectly, and itself.
function(collect_own_libraries target)
  if(NOT TARGET ${target} OR target IN_LIST found)
    return()
  endif()
  get_target_property(imported ${target} IMPORTED)
  get_target_property(type ${target} TYPE)
  if(imported OR NOT type STREQUAL STATIC_LIBRARY)
    return()
  endif()
  list(APPEND found ${target})
  get_target_property(links ${target} LINK_LIBRARIES)
  foreach(link IN LISTS links)
    collect_own_libraries(${link})
  endforeach()
  set(found ${found} PARENT_SCOPE)
endfunction()

# One archive of the very objects that the program has. They are compiled for an executable, so it cannot be shared.
set(found)
collect_own_libraries(shardtune_api)
list(TRANSFORM found REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
add_library(library STATIC ${objects})
set_target_properties(library PROPERTIES OUTPUT_NAME shardtune LINKER_LANGUAGE CXX)
add_dependencies(shardtune library)

# Only for the linter's sake: the tests build it against an installation.
add_executable(fine_tune EXCLUDE_FROM_ALL examples/fine_tune.cc)
target_link_libraries(fine_tune PRIVATE shardtune_api shardtune_warnings)

# Libraries come from the prefix if it has them, as a conda environment does, or else from where the build found them.
set(binaries shardtune shardtune_engine shardtune_torch shardtune_arrow)
if(SHARDTUNE_CUDA)
  list(APPEND binaries shardtune_cuda)
endif()
set_target_properties(${binaries} PROPERTIES INSTALL_RPATH "$ORIGIN/../lib;${CMAKE_BUILD_RPATH}")
if(NOT CMAKE_BUILD_RPATH OR SHARDTUNE_CUDA)
  set_target_properties(${binaries} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
# The link path leaves out whatever lies in the checkout, as a virtual environment may.
set_property(TARGET ${binaries} APPEND PROPERTY INSTALL_RPATH ${nvidia_library_folders})
# Or CMake ends the built program's search path with an empty entry, which the loader takes for the current folder.
set_target_properties(${binaries} PROPERTIES BUILD_WITH_INSTALL_RPATH ON)

install(TARGETS ${binaries} library RUNTIME DESTINATION bin LIBRARY DESTINATION lib ARCHIVE DESTINATION lib)
install(DIRECTORY include/shardtune DESTINATION include)
install(FILES LICENSE DESTINATION share/doc/shardtune)
install(DIRECTORY examples DESTINATION share/doc/shardtune)

write_basic_package_version_file(shardtune-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/shardtune-config.cmake ${PROJECT_BINARY_DIR}/shardtune-config-version.cmake
  DESTINATION lib/cmake/shardtune)

install(CODE "set(program [[$<TARGET_FILE:shardtune>]])")
install(CODE "set(objdump [[${CMAKE_OBJDUMP}]])")
install(SCRIPT cmake/install_from_program.cmake)
