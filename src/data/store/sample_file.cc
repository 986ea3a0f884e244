#include "data/store/sample_file.h"

#include <algorithm>
#include <utility>

#include "base/json.h"
#include "data/scratch_file.h"

namespace shardtune::data {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RowCounts, cut, empty_prompt, with_context, split, tool_calls_as_text, no_label,
                                   empty_answer, bad_answer, nothing_to_train, answer_cut_off, equal_sides, no_prompt,
                                   long_prompt, no_expected, desirable, undesirable, largest_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LargestId, id, place)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Dataset::Facts, task, classes, class_numbers, largest_id, row_counts, shared_system,
                                   shared_thinking, part_sizes, files)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Reading, summary, notes, format, prompt, answer, rejected, labels, has_chats,
                                   class_names)

namespace {

constexpr int64_t kCopyBytes = 1 << 20;

struct Trailer {
  int64_t index_offset;
  int64_t facts_offset;
  uint64_t checksum;
  uint64_t version;
};

template <typename Use>
void for_each_block(const File& file, int64_t size, const Use& use) {
  std::string block;
  for (int64_t offset = 0; offset < size; offset += kCopyBytes) {
    block.resize(std::min(kCopyBytes, size - offset));
    file.read_at(offset, std::as_writable_bytes(std::span(block)));
    use(std::string_view(block));
  }
}

// Only the program that wrote an entry looks for it, so any fast hash will do.
uint64_t checksum(const File& file, int64_t size, const Trailer& trailer) {
  const std::hash<std::string_view> hash;
  uint64_t sum = hash(fmt::format("{} {}", trailer.index_offset, trailer.facts_offset));
  for_each_block(file, size, [&](std::string_view block) { sum = 31 * sum + hash(block); });
  return sum;
}

}  // namespace

SampleWriter::SampleWriter(const File& file)
    : file_(file), index_file_(scratch_file()), tokens_(file), index_(index_file_) {}

void SampleWriter::add(Sample sequence, std::span<const float> targets, Kin kin, Origin origin,
                       std::string_view record) {
  const Dataset::Entry entry{tokens_.size(), static_cast<int32_t>(sequence.size()),
                             static_cast<int32_t>(sequence.trained_tokens()), kin, origin};
  index_.add(std::span(&entry, 1));
  tokens_.add(sequence.input_ids);
  tokens_.add(sequence.labels);
  tokens_.add(targets);
  tokens_.add(record);
}

void SampleWriter::finish(const Dataset::Facts& facts, const Reading& reading) {
  tokens_.align(alignof(Dataset::Entry));
  Trailer trailer{tokens_.size(), tokens_.size() + index_.size(), 0, kSampleFileVersion};
  index_.flush();
  for_each_block(index_file_, index_.size(), [&](std::string_view block) { tokens_.add(block); });
  std::string described;
  Json::to_cbor(Json{{"facts", facts}, {"reading", reading}}, described);
  tokens_.add(described);
  tokens_.flush();
  trailer.checksum = checksum(file_, tokens_.size(), trailer);
  file_.write_at(tokens_.size(), std::as_bytes(std::span(&trailer, 1)));
}

std::optional<FileSamples> open_sample_file(const File& file) {
  Trailer trailer{};
  const int64_t size = file.size() - static_cast<int64_t>(sizeof(trailer));
  if (size < 0) return std::nullopt;
  file.read_at(size, std::as_writable_bytes(std::span(&trailer, 1)));
  if (trailer.version != kSampleFileVersion || trailer.checksum != checksum(file, size, trailer)) return std::nullopt;
  std::string bytes(size - trailer.facts_offset, '\0');
  file.read_at(trailer.facts_offset, std::as_writable_bytes(std::span(bytes)));
  const Json described = Json::from_cbor(bytes);
  return FileSamples{{described.at("facts").get<Dataset::Facts>(), file, trailer.index_offset, trailer.facts_offset},
                     described.at("reading").get<Reading>()};
}

}  // namespace shardtune::data
