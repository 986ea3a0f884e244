#include "data/store/cache_key.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "crypto/sha256.h"
#include "data/store/sample_file.h"

namespace shardtune::data {
namespace {

constexpr int64_t kBlockBytes = 1 << 20;

constexpr std::array kModelFiles = {"tokenizer.json",
                                    "tokenizer_config.json",
                                    "special_tokens_map.json",
                                    "added_tokens.json",
                                    "vocab.json",
                                    "merges.txt",
                                    "config.json",
                                    "chat_template.jinja",
                                    "chat_template.json",
                                    "processor_config.json",
                                    "additional_chat_templates/tool_use.jinja"};

void add_file(crypto::Sha256& hash, std::string_view name, const fs::path& path) {
  const File file(path, File::Mode::kRead);
  const int64_t size = file.size();
  hash.add(fmt::format("{:?} {}:", name, size));
  std::string block;
  for (int64_t offset = 0; offset < size; offset += kBlockBytes) {
    block.resize(std::min(kBlockBytes, size - offset));
    file.read_at(offset, std::as_writable_bytes(std::span(block)));
    hash.add(block);
  }
}

// No version number would be raised for every change to the tokenizer, the templates or a reader.
std::string describe_program() {
  constexpr const char* kProgram = "/proc/self/exe";
  std::error_code unknown;
  return fmt::format("{} {} {}", kSampleFileVersion, fs::file_size(kProgram, unknown),
                     fs::last_write_time(kProgram, unknown).time_since_epoch().count());
}

std::string describe(const DataOptions& o) {
  const auto number = [](auto choice) { return static_cast<int>(choice); };
  const auto columns =
      std::tuple(number(o.format), o.prompt, o.prompt_separator, o.skips_empty_cells, o.answer, o.rejected,
                 o.rejected_prompt, o.label, o.more_labels, o.system, o.system_prompt, o.rename, o.replace);
  const auto chains = std::tuple(o.parent, o.id, o.only_leaves, o.skip_parent, o.random_parent,
                                 o.chain_seed.has_value(), o.chain_seed.value_or(0), o.held_out);
  return fmt::format(
      "{}", std::tuple(columns, chains, o.markers.eos_after, o.tools_as_text, number(o.train_on), o.ignores_weights,
                       o.length_limit(), o.piece_length(), o.keeps_end, o.skip_empty, o.sheet, o.encoding, o.delimiter,
                       o.keeps_line_breaks, number(o.task), o.classes, o.padding_id, o.may_lack_context,
                       o.prefers_alpaca, o.may_lack_answers, o.prompt_limit()));
}

}  // namespace

std::string cache_key(std::span<const Part> parts, std::span<const std::vector<DataFile>> files,
                      const ChatFormat& format) {
  crypto::Sha256 hash;
  hash.add(fmt::format("{}", std::tuple(describe_program(), format.identity())));
  for (const char* name : kModelFiles) {
    std::error_code unreadable;
    if (fs::is_regular_file(format.folder() / name, unreadable)) add_file(hash, name, format.folder() / name);
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    hash.add(fmt::format("{}", std::tuple(parts[i].source.split_text, describe(parts[i].options))));
    for (const DataFile& file : files[i])
      add_file(hash, fmt::format("data {}", std::tuple(file.name, file.delimiter, file.encoding)), file.path);
  }
  return hash.finish();
}

}  // namespace shardtune::data
