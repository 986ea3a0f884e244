#include "data/parquet/encodings.h"

#include <algorithm>
#include <limits>
#include <string>
#include <utility>

namespace shardtune::data::parquet {
namespace {

enum Encoding { kOldDictionary = 2, kDelta = 5, kDeltaLengths, kSharedPrefixes, kDictionary, kSplitStreams };

constexpr uint64_t kMostInPage = std::numeric_limits<int32_t>::max();

uint64_t unpack(std::string_view bytes, uint64_t index, int width) {
  require((index + 1) * width <= 8 * bytes.size(), "its data ends too soon");
  uint64_t value = 0;
  for (int done = 0; done < width;) {
    const uint64_t bit = index * width + done;
    value |= static_cast<uint64_t>(static_cast<uint8_t>(bytes[bit / 8]) >> bit % 8) << done;
    done += 8 - static_cast<int>(bit % 8);
  }
  return width == 64 ? value : value & ((uint64_t{1} << width) - 1);
}

// Some writers leave out the padding of the last group.
std::string_view take_up_to(ByteReader& bytes, uint64_t count) {
  return bytes.take(std::min<uint64_t>(count, bytes.rest().size()));
}

std::string_view as_byte(uint64_t bit) { return std::string_view("\0\1", 2).substr(bit != 0 ? 1 : 0, 1); }

// A first number, then blocks of differences. Each block has its smallest one, and groups of the rest above that.
class DeltaDecoder {
 public:
  explicit DeltaDecoder(std::string_view bytes) : bytes_(bytes) {
    const uint64_t block = bytes_.varint();
    groups_ = bytes_.varint();
    require(groups_ > 0 && block >= groups_ && block <= kMostInPage, "a block has an impossible size");
    group_size_ = index_ = block / groups_;
    left_ = bytes_.varint();
    require(left_ <= kMostInPage, "a page has too many values");
    value_ = bytes_.zigzag();
  }

  uint64_t next() {
    require(left_-- > 0, "a page has too few values");
    if (std::exchange(is_first_, false)) return value_;
    if (index_ == group_size_) start_group();
    return value_ += smallest_ + unpack(group_, index_++, width_);
  }

  // What follows the numbers. Call it before `next`.
  std::string_view after() const {
    DeltaDecoder copy = *this;
    for (uint64_t passed = 1; passed < left_; passed += group_size_) copy.start_group();
    return copy.bytes_.rest();
  }

 private:
  void start_group() {
    if (widths_.rest().empty()) {
      smallest_ = bytes_.zigzag();
      widths_ = ByteReader(bytes_.take(groups_));
    }
    width_ = widths_.byte();
    require(width_ <= 64, "a number is too wide");
    group_ = take_up_to(bytes_, group_size_ * width_ / 8);
    index_ = 0;
  }

  ByteReader bytes_;
  ByteReader widths_{{}};
  std::string_view group_;
  uint64_t groups_ = 0;
  uint64_t group_size_ = 0;
  uint64_t index_ = 0;
  uint64_t left_ = 0;
  uint64_t value_ = 0;
  uint64_t smallest_ = 0;
  int width_ = 0;
  bool is_first_ = true;
};

ValueDecoder plain(std::string_view bytes, int width) {
  if (width == kOneBit) return [bytes, index = uint64_t{0}]() mutable { return as_byte(unpack(bytes, index++, 1)); };
  return [reader = ByteReader(bytes), width]() mutable {
    return width == kAnyWidth ? reader.take_with_length() : reader.take(width);
  };
}

ValueDecoder from_dictionary(std::string_view bytes, std::span<const std::string_view> dictionary) {
  ByteReader reader(bytes);
  const int width = reader.byte();
  return [indices = RunDecoder(reader.rest(), width), dictionary]() mutable {
    const uint64_t index = indices.next();
    require(index < dictionary.size(), "an index lies outside its dictionary");
    return dictionary[index];
  };
}

ValueDecoder lengths_first(std::string_view bytes) {
  DeltaDecoder lengths(bytes);
  return [lengths, texts = ByteReader(lengths.after())]() mutable {
    return texts.take(static_cast<uint32_t>(lengths.next()));
  };
}

ValueDecoder shared_prefixes(std::string_view bytes) {
  DeltaDecoder prefixes(bytes);
  return [prefixes, suffix = lengths_first(prefixes.after()), text = std::string()]() mutable -> std::string_view {
    const auto shared = static_cast<uint32_t>(prefixes.next());
    require(shared <= text.size(), "a prefix is longer than its text");
    text.resize(shared);
    return text += suffix();
  };
}

// All first bytes, then all second bytes, and so on.
ValueDecoder split_streams(std::string_view bytes, size_t width) {
  return [bytes, width, index = size_t{0}, value = std::string()]() mutable -> std::string_view {
    const size_t count = bytes.size() / width;
    require(index < count, "a page has too few values");
    value.clear();
    for (size_t i = 0; i < width; ++i) value += bytes[i * count + index];
    ++index;
    return value;
  };
}

}  // namespace

RunDecoder::RunDecoder(std::string_view bytes, int width) : bytes_(bytes), width_(width) {
  require(width <= 32, "a number is too wide");
}

uint64_t RunDecoder::next() {
  while (left_ == 0) {
    const uint64_t header = bytes_.varint();
    require(header / 2 <= kMostInPage, "a run is too long");
    is_packed_ = header % 2 == 1;
    left_ = is_packed_ ? header / 2 * 8 : header / 2;
    run_ = take_up_to(bytes_, is_packed_ ? header / 2 * width_ : (width_ + 7) / 8);
    index_ = 0;
  }
  --left_;
  return unpack(run_, is_packed_ ? index_++ : 0, width_);
}

ValueDecoder decode_values(int64_t encoding, std::string_view bytes, int width,
                           std::span<const std::string_view> dictionary) {
  if (encoding == kPlain) return plain(bytes, width);
  if (encoding == kDictionary || encoding == kOldDictionary) return from_dictionary(bytes, dictionary);
  if (encoding == kDeltaLengths) return lengths_first(bytes);
  if (encoding == kSharedPrefixes) return shared_prefixes(bytes);
  if (encoding == kSplitStreams && width > 0) return split_streams(bytes, width);
  if (encoding == kRuns && width == kOneBit)
    return [bits = RunDecoder(ByteReader(bytes).take_with_length(), 1)]() mutable { return as_byte(bits.next()); };
  if (encoding == kDelta && (width == 4 || width == 8)) {
    return [numbers = DeltaDecoder(bytes), width, value = uint64_t{0}]() mutable {
      value = numbers.next();
      return std::string_view(reinterpret_cast<const char*>(&value), width);
    };
  }
  throw InputError("Parquet's encoding {} is not supported; write the file again with pyarrow's defaults", encoding);
}

}  // namespace shardtune::data::parquet
