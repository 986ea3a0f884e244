# Included in llama.cpp's project when llama-cpp.yml is installed. The library for its tools would double the time that
# it takes to compile, and llama-cpp-python overrides the option.
set(LLAMA_BUILD_COMMON OFF)
