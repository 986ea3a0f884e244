#include "export/model_upload.h"

#include <algorithm>

#include "base/disk_space.h"
#include "base/log.h"
#include "export/companion_files.h"
#include "export/model_card.h"
#include "export/model_folder.h"
#include "model/adapter.h"
#include "weights/model_index.h"

namespace shardtune::exporting {
namespace {

// Opened for each read, as a folder may have more files than a process may keep open.
hub::LocalFile local_file(const fs::path& file, std::string path) {
  const auto read = [file](int64_t offset, std::span<std::byte> bytes) {
    File(file, File::Mode::kRead).read_at(offset, bytes);
  };
  return {std::move(path), {File(file, File::Mode::kRead).size(), read}};
}

bool is_part_of_a_model(const fs::path& file) {
  const std::string name = file.filename();
  return weights::is_model_file(name) || is_companion(name) || name == "config.json" ||
         name == model::kAdapterConfigFile || file.extension() == ".safetensors" || file.extension() == ".gguf";
}

std::vector<hub::LocalFile> files_under(const fs::path& folder) {
  std::vector<hub::LocalFile> files;
  for (fs::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
    const fs::path& file = entry->path();
    if (file.filename() == kUnfinishedFile) {
      throw InputError("{} is unfinished; repeat the command that began it", file.parent_path().string());
    }
    // Such as .git, .cache and .env.
    if (file.filename().string().starts_with('.') && file.filename() != ".gitattributes") {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      files.push_back(local_file(file, file.lexically_relative(folder)));
      files.back().is_optional = !is_part_of_a_model(file);
    } else if (entry->is_symlink()) {
      throw InputError("{} is a link to {}, so nothing was sent; put the files in its place, or remove it",
                       file.string(), entry->is_directory() ? "a folder" : "no file");
    }
  }
  if (files.empty()) throw InputError("{} has no files; name a model, an adapter or a run", folder.string());
  std::ranges::sort(files, {}, &hub::LocalFile::path);
  return files;
}

bool is_model_file(const std::string& path) { return weights::is_model_file(path); }

// What transformers would prefer to a new model's files, or apply on top of them.
bool would_shadow_a_model(const std::string& path) {
  return is_model_file(path) || path == model::kAdapterConfigFile || path == model::kAdapterWeightsFile ||
         path == model::kBaseDigestFile || path == "chat_template.jinja" ||
         path.starts_with("additional_chat_templates/");
}

}  // namespace

std::string push_files(const fs::path& path, const hub::UploadOptions& options,
                       const std::optional<std::string>& card) {
  const hub::Settings settings = hub::Settings::from_environment();
  std::vector<hub::LocalFile> files =
      fs::is_directory(path) ? files_under(path) : std::vector{local_file(path, path.filename())};
  if (card) files.emplace_back("README.md", hub::Body::of(*card));
  for (const hub::LocalFile& file : files) hub::check_can_be_published(file, settings);
  hub::Upload upload(settings, options);
  if (const auto present = card ? upload.present_card() : std::nullopt; present && !is_untouched_card(*present)) {
    log::warn("the repository keeps its own README.md; check any scores in it, or delete it there and push again");
    files.pop_back();
  }
  upload.check_card(files);
  upload.add(files);
  if (fs::is_directory(path) && std::ranges::any_of(files, is_model_file, &hub::LocalFile::path)) {
    upload.delete_others(would_shadow_a_model);
  }
  return upload.commit();
}

std::string push_model(const ModelPlan& plan, const fs::path& staging, const ShardOptions& shards,
                       const hub::UploadOptions& options) {
  const hub::Settings settings = hub::Settings::from_environment();
  const ShardedModel model(plan, shards.shard_bytes);
  std::vector<hub::LocalFile> small_files;
  for (const auto& [name, contents] : model.files) {
    hub::check_can_be_published(small_files.emplace_back(name, hub::Body::of(contents)), settings);
  }
  require_disk_space(staging, std::ranges::max(model.shards, {}, &Shard::bytes).bytes, "one shard",
                     "use --staging-dir or a smaller --max-shard-size");
  const auto staged_file = [&] {
    try {
      return File::create_unnamed(staging, "shard");
    } catch (const RunError& error) {
      throw InputError("{}; name a folder that you may write with --staging-dir", error.what());
    }
  };
  staged_file();  // Fails now, and not once the repository exists.

  hub::Upload upload(settings, options);
  upload.check_card(small_files);
  for (const Shard& shard : model.shards) {
    const weights::SafetensorsFile staged = [&] {
      TileStream stream(shards.threads, fmt::format("{} {}", plan.activity, shard.name), bytes_of(shard.tensors));
      return write_shard(shard, staged_file(), stream, /*durable=*/false);
    }();
    const hub::LocalFile file{shard.name, hub::Body::of(staged.file())};
    upload.add({&file, 1});
  }
  upload.add(small_files);
  upload.delete_others(would_shadow_a_model);
  return upload.commit();
}

}  // namespace shardtune::exporting
