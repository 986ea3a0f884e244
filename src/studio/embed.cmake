# Writes OUTPUT, a C++ file in which the function NAME gives FILES, which are below FOLDER.
list(LENGTH FILES count)
set(entries "")
foreach(file ${FILES})
  file(READ ${FOLDER}/${file} bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  string(APPEND entries "      PageFile{\"${file}\", \"${bytes}\"sv},\n")
endforeach()
file(WRITE ${OUTPUT} "#include <array>

#include \"studio/page_files.h\"

std::span<const shardtune::studio::PageFile> shardtune::studio::${NAME}() {
  using namespace std::string_view_literals;
  static constexpr std::array<PageFile, ${count}> kFiles = {
${entries}  };
  return kFiles;
}
")
