#include "data/parquet/column_reader.h"

#include <arrow/result.h>
#include <arrow/util/compression.h>

#include <algorithm>
#include <array>
#include <bit>

#include "base/quantity.h"

namespace shardtune::data::parquet {
namespace {

using arrow::Compression;

enum ChunkField { kOtherFile = 1, kMetadata = 3 };
enum MetadataField { kCodec = 4, kEntries, kDataOffset = 9, kDictionaryOffset = 11 };
enum PageField { kKind = 1, kFullSize, kStoredSize, kDataHeader = 5, kDictionaryHeader = 7, kDataHeader2 };
enum PageKind { kDataPage, kDictionaryPage = 2, kDataPage2 };
enum HeaderField { kCount = 1, kEncoding, kDefinitionEncoding, kRepetitionEncoding };
enum Header2Field { kEncoding2 = 4, kDefinitionBytes, kRepetitionBytes, kIsCompressed };

constexpr std::array kCodecs = {Compression::UNCOMPRESSED, Compression::SNAPPY, Compression::GZIP,
                                Compression::LZO,          Compression::BROTLI, Compression::LZ4_HADOOP,
                                Compression::ZSTD,         Compression::LZ4};

constexpr int64_t kUsualHeaderBytes = 1 << 10;
constexpr int64_t kMaxHeaderBytes = 16 << 20;
constexpr int64_t kMaxPageBytes = int64_t{1} << 30;

int bits_for(int highest_level) { return std::bit_width(static_cast<unsigned>(highest_level)); }

RunDecoder take_levels(ByteReader& page, int highest_level, int64_t encoding) {
  if (highest_level == 0) return {{}, 0};
  if (encoding != kRuns)
    throw InputError("the file packs its levels as early Parquet did; write it again with pyarrow");
  return {page.take_with_length(), bits_for(highest_level)};
}

}  // namespace

ColumnReader::ColumnReader(const File& file, const Field& leaf, const Thrift& chunk) : file_(file), leaf_(leaf) {
  if (const Thrift* other = chunk.find(kOtherFile); other != nullptr && !other->text.empty())
    throw InputError("the file only describes other Parquet files; name those");
  const Thrift& metadata = chunk.at(kMetadata);
  codec_ = metadata.count(kCodec);
  require(codec_ < std::ssize(kCodecs), "it is compressed in an unknown way");
  left_in_chunk_ = metadata.count(kEntries);
  offset_ = metadata.count(kDataOffset);
  if (const int64_t earlier = metadata.number_or(kDictionaryOffset, 0); earlier > 0)
    offset_ = std::min(offset_, earlier);
}

int ColumnReader::definition() {
  require(look_ahead(), "a column has too few values");
  return definition_;
}

int ColumnReader::repetition() { return look_ahead() ? repetition_ : 0; }

std::string_view ColumnReader::take() {
  const bool has_value = definition() == leaf_.definition && leaf_.type != Field::Type::kOther;
  has_entry_ = false;
  if (!has_value) return {};
  if (!values_) values_ = decode_values(encoding_, value_bytes_, leaf_.width, dictionary_);
  return values_();
}

bool ColumnReader::look_ahead() {
  if (has_entry_ || left_in_chunk_ == 0) return has_entry_;
  while (left_in_page_ == 0) read_page();
  --left_in_page_;
  --left_in_chunk_;
  repetition_ = leaf_.repetition == 0 ? 0 : static_cast<int>(repetitions_.next());
  definition_ = leaf_.definition == 0 ? 0 : static_cast<int>(definitions_.next());
  require(repetition_ <= leaf_.repetition && definition_ <= leaf_.definition, "a level is too high");
  return has_entry_ = true;
}

void ColumnReader::read_page() {
  // Only its numbers are used, so it may outlive the bytes. How many it takes is known only once it is parsed.
  Thrift header;
  for (int64_t guess = kUsualHeaderBytes; header.items.empty(); guess *= 8) {
    const std::string bytes = read_bytes(std::min(guess, file_.size() - offset_));
    try {
      ByteReader reader(bytes);
      header = Thrift::read(reader);
      require(!header.items.empty(), "a page has no header");
      offset_ += std::ssize(bytes) - std::ssize(reader.rest());
    } catch (const Damaged&) {
      if (guess >= kMaxHeaderBytes || std::ssize(bytes) < guess) throw;
    }
  }
  const int64_t size = header.count(kFullSize);
  if (std::max(size, header.count(kStoredSize)) > kMaxPageBytes)
    throw InputError("a page is larger than {}; write the file with smaller pages", format_bytes(kMaxPageBytes));
  stored_page_ = read_bytes(header.count(kStoredSize));
  offset_ += std::ssize(stored_page_);
  values_ = nullptr;

  const int64_t kind = header.count(kKind);
  if (kind == kDictionaryPage && leaf_.type != Field::Type::kOther) {
    dictionary_page_ = decompressed(stored_page_, size);
    const ValueDecoder next = decode_values(kPlain, dictionary_page_, leaf_.width, {});
    dictionary_.clear();
    for (int64_t left = header.at(kDictionaryHeader).count(kCount); left > 0; --left) dictionary_.push_back(next());
  } else if (kind == kDataPage) {
    const Thrift& data = header.at(kDataHeader);
    page_ = decompressed(stored_page_, size);
    ByteReader page(page_);
    repetitions_ = take_levels(page, leaf_.repetition, data.count(kRepetitionEncoding));
    definitions_ = take_levels(page, leaf_.definition, data.count(kDefinitionEncoding));
    value_bytes_ = page.rest();
    encoding_ = data.count(kEncoding);
    left_in_page_ = data.count(kCount);
  } else if (kind == kDataPage2) {
    const Thrift& data = header.at(kDataHeader2);
    ByteReader page(stored_page_);
    repetitions_ = {page.take(data.count(kRepetitionBytes)), bits_for(leaf_.repetition)};
    definitions_ = {page.take(data.count(kDefinitionBytes)), bits_for(leaf_.definition)};
    value_bytes_ = page.rest();
    if (data.number_or(kIsCompressed, 1) != 0)
      value_bytes_ = page_ =
          decompressed(value_bytes_, size - data.count(kRepetitionBytes) - data.count(kDefinitionBytes));
    encoding_ = data.count(kEncoding2);
    left_in_page_ = data.count(kCount);
  }
}

std::string ColumnReader::read_bytes(int64_t count) const {
  require(count >= 0 && count <= file_.size() - offset_, "a page lies outside the file");
  std::string bytes(count, '\0');
  file_.read_at(offset_, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::string ColumnReader::decompressed(std::string_view bytes, int64_t size) const {
  if (kCodecs[codec_] == Compression::UNCOMPRESSED) return std::string(bytes);
  require(size >= 0, "a size is negative");
  if (size == 0) return {};
  const auto codec = arrow::util::Codec::Create(kCodecs[codec_]);
  if (!codec.ok()) {
    throw InputError("{} compression is not supported; write the file again with snappy or zstd",
                     arrow::util::Codec::GetCodecAsString(kCodecs[codec_]));
  }
  std::string full(size, '\0');
  const auto written = (*codec)->Decompress(std::ssize(bytes), reinterpret_cast<const uint8_t*>(bytes.data()), size,
                                            reinterpret_cast<uint8_t*>(full.data()));
  require(written.ok() && *written == size, "a page cannot be decompressed");
  return full;
}

}  // namespace shardtune::data::parquet
