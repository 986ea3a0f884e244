#pragma once

#include <string>
#include <string_view>

#include "base/file.h"

// The libraries that are loaded only when a run needs them. Those of a build or a conda package name what they need,
// and find it by their search paths. Those of a wheel take it from pip's `torch` and `pyarrow`, wherever these lie.
namespace shardtune::libraries {

bool is_wheel();

// The CAs that came with the wheel's libcurl, which itself looks for them where it was built.
fs::path wheel_certificates();

// The folder of a package that the wheel depends on. Throws InputError if it is missing, or is not of the version that
// the wheel was built for.
fs::path package_folder(const std::string& package);

// Whether this installation has a libshardtune_*.so of that name.
bool has_own(std::string_view name);

// Both last for the process's life, and throw RunError. The first gives its symbols to all that is loaded later.
void load_from_package(const std::string& package, const fs::path& library);
void* load_own(std::string_view name);

// What one of our own defines as extern "C".
const void* find(void* library, const char* symbol);

}  // namespace shardtune::libraries
