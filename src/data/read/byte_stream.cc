#include "data/read/byte_stream.h"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <new>

#include "base/error.h"

namespace shardtune::data {

// Not libarchive's filters, which do not check gzip's checksum.
class ByteStream::Codec {
 public:
  Codec() = default;
  Codec(const Codec&) = delete;
  Codec& operator=(const Codec&) = delete;
  virtual ~Codec() = default;

  // Takes what it can from the front of `input`, and returns how much of `output` it filled.
  virtual size_t decompress(std::string_view& input, std::span<char> output) = 0;

  // A file may hold several frames, and must end with one.
  bool is_between_frames = true;
};

namespace {

class Gzip final : public ByteStream::Codec {
 public:
  Gzip() {
    constexpr int kGzipHeader = 16;
    if (inflateInit2(&stream_, MAX_WBITS + kGzipHeader) != Z_OK) throw std::bad_alloc();
  }
  ~Gzip() override { inflateEnd(&stream_); }

  size_t decompress(std::string_view& input, std::span<char> output) override {
    if (is_between_frames) inflateReset(&stream_);
    stream_.next_in = reinterpret_cast<const Bytef*>(input.data());
    stream_.avail_in = static_cast<uInt>(input.size());
    stream_.next_out = reinterpret_cast<Bytef*>(output.data());
    stream_.avail_out = static_cast<uInt>(output.size());
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR)
      throw InputError("gzip: {}", stream_.msg != nullptr ? stream_.msg : zError(status));
    is_between_frames = status == Z_STREAM_END;
    input.remove_prefix(input.size() - stream_.avail_in);
    return output.size() - stream_.avail_out;
  }

 private:
  z_stream stream_{};
};

class Zstd final : public ByteStream::Codec {
 public:
  Zstd() {
    if (!context_) throw std::bad_alloc();
  }

  size_t decompress(std::string_view& input, std::span<char> output) override {
    ZSTD_inBuffer from{input.data(), input.size(), 0};
    ZSTD_outBuffer to{output.data(), output.size(), 0};
    const size_t status = ZSTD_decompressStream(context_.get(), &to, &from);
    if (ZSTD_isError(status) != 0) throw InputError("zstd: {}", ZSTD_getErrorName(status));
    is_between_frames = status == 0;
    input.remove_prefix(from.pos);
    return to.pos;
  }

 private:
  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

}  // namespace

ByteStream::ByteStream(const fs::path& path) : file_(path, File::Mode::kRead), size_(file_.size()) {
  start_ = read_stored(64);
  offset_ = 0;
  if (start_.starts_with("\x1f\x8b")) codec_ = std::make_unique<Gzip>();
  if (start_.starts_with("\x28\xb5\x2f\xfd")) codec_ = std::make_unique<Zstd>();
}

ByteStream::~ByteStream() = default;

std::string ByteStream::read_stored(int64_t most) {
  std::string bytes(std::min(most, size_ - offset_), '\0');
  file_.read_at(offset_, std::as_writable_bytes(std::span(bytes)));
  offset_ += std::ssize(bytes);
  return bytes;
}

std::string ByteStream::read(int64_t most) {
  if (!codec_) return read_stored(most);
  std::string bytes(most, '\0');
  size_t count = 0;
  while (count == 0) {
    if (unread_.empty()) unread_ = block_ = read_stored(most);
    const bool has_ended = unread_.empty();
    if (has_ended && codec_->is_between_frames) break;
    count = codec_->decompress(unread_, bytes);
    if (has_ended && count == 0 && !codec_->is_between_frames) throw InputError("it ends within compressed data");
  }
  bytes.resize(count);
  return bytes;
}

}  // namespace shardtune::data
