#include "base/libraries.h"

#include <dlfcn.h>

#include <algorithm>
#include <cctype>

#include "base/environment.h"
#include "base/error.h"
#include "base/json.h"

namespace shardtune::libraries {
namespace {

const fs::path& own_folder() {
  static const fs::path folder = [] {
    Dl_info engine{};
    expect(dladdr(reinterpret_cast<const void*>(&own_folder), &engine) != 0, "that the engine is a shared library");
    return fs::weakly_canonical(engine.dli_fname).parent_path();
  }();
  return folder;
}

// Written by packaging/wheel_contents.py: for a package, its `version`, the `file` of its own that states one,
// and what a user can do `otherwise`.
fs::path wheel_manifest() { return own_folder() / "built-for.json"; }

// From a line such as __version__ = '2.11.0+cu130'.
std::string stated_version(const fs::path& file) {
  const std::string text = fs::exists(file) ? read_file(file) : "";
  const size_t start = text.find('\'', text.find("\n__version__ = "));
  return start == std::string::npos ? "unknown" : text.substr(start + 1, text.find('\'', start + 1) - start - 1);
}

}  // namespace

bool is_wheel() {
  static const bool has_manifest = fs::exists(wheel_manifest());
  return has_manifest;
}

fs::path wheel_certificates() { return own_folder() / "cacert.pem"; }

fs::path package_folder(const std::string& package) {
  const Json pin = Json::parse(read_file(wheel_manifest())).at(package);
  const auto wanted = pin.at("version").get<std::string>();
  const std::string install = fmt::format("pip install '{}=={}.*'", package, wanted);

  // The `shardtune` command asks Python, which may have several folders of packages.
  std::string variable = fmt::format("SHARDTUNE_{}_PACKAGE", package);
  std::ranges::transform(variable, variable.begin(), [](unsigned char letter) { return std::toupper(letter); });
  const fs::path folder =
      environment_variable(variable.c_str()).value_or(own_folder().parent_path().parent_path() / package);
  if (!fs::is_directory(folder)) throw InputError("{} is not installed; {}", package, install);

  const std::string found = stated_version(folder / pin.at("file").get<std::string>());
  if (found.starts_with(wanted + ".")) return folder;
  throw InputError("this wheel of shardtune was built for {} {}, but {} is installed; {}{}", package, wanted, found,
                   install, pin.at("otherwise").get<std::string>());
}

bool has_own(std::string_view name) { return fs::exists(own_folder() / name); }

void load_from_package(const std::string& package, const fs::path& library) {
  if (dlopen((package_folder(package) / library).c_str(), RTLD_LAZY | RTLD_GLOBAL) == nullptr)
    throw RunError("cannot load {}: {}; install {} again, with all that it depends on", package, dlerror(), package);
}

void* load_own(std::string_view name) {
  // Bound at once, so that a symbol which a package lacks is an error here, and no crash in the middle of a run.
  void* const library = dlopen((own_folder() / name).c_str(), is_wheel() ? RTLD_NOW : RTLD_LAZY);
  if (library == nullptr) throw RunError("cannot load {}: {}; install shardtune again", name, dlerror());
  return library;
}

const void* find(void* library, const char* symbol) {
  const void* const address = dlsym(library, symbol);
  expect(address != nullptr, "libraries of the same build");
  return address;
}

}  // namespace shardtune::libraries
