#include "model/family.h"

#include <map>
#include <mutex>

#include "base/torch_library.h"

namespace shardtune::model {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string_view, Family> families;
};

Registry& registry() {
  static Registry only;
  return only;
}

const Family* find_loaded(std::string_view model_type) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().families.find(model_type);
  return found == registry().families.end() ? nullptr : &found->second;
}

}  // namespace

int64_t read_depth(const Settings& settings, const std::string& key) {
  constexpr int64_t kMostLayers = 10'000;
  const int64_t depth = settings.size(key);
  if (depth > kMostLayers) settings.fail(key, fmt::format("is {} but must be from 1 to {}", depth, kMostLayers));
  return depth;
}

bool add_family(const Family& family) {
  const std::scoped_lock lock(registry().mutex);
  const bool is_new = registry().families.emplace(family.model_type, family).second;
  expect(is_new && (family.build != nullptr || !family.text_types.empty()),
         "one family for each model type, with a `build`");
  return true;
}

Family wrapper_family(Family family) {
  family.embedding = "model.language_model.embed_tokens";
  return family;
}

const Family* find_family(std::string_view model_type) {
  if (const Family* family = find_loaded(model_type)) return family;
  torch_library::load();
  return find_loaded(model_type);
}

std::vector<std::string_view> model_types() {
  torch_library::load();
  const std::scoped_lock lock(registry().mutex);
  std::vector<std::string_view> types;
  for (const auto& [type, family] : registry().families) {
    if (!family.language_model_class.empty()) types.push_back(type);
  }
  return types;
}

}  // namespace shardtune::model
