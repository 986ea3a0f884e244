#include "weights/safetensors.h"

#include <algorithm>

#include "base/json.h"
#include "base/quantity.h"

namespace shardtune::weights {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kLargestHeader = 100'000'000;

int64_t bits_per_element(std::string_view type) {
  if (type == "BOOL") return 8;
  // Every other name starts with letters and then its width: F32, BF16, F8_E4M3.
  const size_t digits = type.find_first_of("123456789");
  return digits == std::string_view::npos ? 0 : std::strtol(std::string(type.substr(digits, 2)).c_str(), nullptr, 10);
}

[[noreturn]] void reject(const fs::path& path, std::string_view cause) {
  throw InputError("{}: {}; download or copy the file again", path.string(), cause);
}

std::string read_header(const File& file) {
  const int64_t size = file.size();
  if (size < kLengthBytes) reject(file.path(), fmt::format("truncated: it has only {}", counted(size, "byte")));
  uint64_t length = 0;
  file.read_at(0, std::as_writable_bytes(std::span(&length, 1)));
  if (std::string_view(reinterpret_cast<const char*>(&length), kLengthBytes) == "version ") {
    throw InputError("{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder",
                     file.path().string());
  }
  if (length > kLargestHeader) reject(file.path(), "not a safetensors file");
  if (static_cast<int64_t>(length) > size - kLengthBytes) reject(file.path(), "truncated inside its header");
  std::string header(length, ' ');
  file.read_at(kLengthBytes, std::as_writable_bytes(std::span(header)));
  return header;
}

// Whether the shape fills exactly `bytes`, without overflowing on a hostile one.
bool fills(const TensorInfo& info, int64_t bytes) {
  int64_t bits = bits_per_element(info.type);
  for (const int64_t extent : info.shape) {
    if (extent < 0 || __builtin_mul_overflow(bits, extent, &bits)) return false;
  }
  return bits / 8 == bytes;
}

}  // namespace

int64_t TensorInfo::elements() const {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

int64_t TensorInfo::bytes() const { return elements() * bits_per_element(type) / 8; }

std::string type_name(ops::DType type) {
  constexpr std::array kNames = {"F32", "BF16", "F16", "I32"};
  return kNames.at(static_cast<size_t>(type));
}

std::optional<ops::DType> float_type(std::string_view name) {
  for (const ops::DType type : {ops::DType::kF32, ops::DType::kBF16, ops::DType::kF16}) {
    if (name == type_name(type)) return type;
  }
  return std::nullopt;
}

std::string safetensors_header(std::span<const TensorInfo> tensors) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  for (int64_t end = 0; const TensorInfo& info : tensors) {
    header[info.name] = {{"dtype", info.type}, {"shape", info.shape}, {"data_offsets", {end, end + info.bytes()}}};
    end += info.bytes();
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), 8), ' ');
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

SafetensorsFile SafetensorsFile::open(const fs::path& path) {
  SafetensorsFile result(File(path, File::Mode::kRead));
  const std::string text = read_header(result.file_);
  const int64_t data_start = kLengthBytes + std::ssize(text);
  std::vector<std::pair<int64_t, int64_t>> ranges;
  try {
    const Json header = Json::parse(text);
    if (!header.is_object()) reject(path, "its header is not a JSON object");
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const TensorInfo info{name, entry.at("dtype"), entry.at("shape").get<std::vector<int64_t>>()};
      const auto [begin, end] = ranges.emplace_back(entry.at("data_offsets").get<std::pair<int64_t, int64_t>>());
      if (begin < 0 || end < begin || !fills(info, end - begin)) {
        reject(path, fmt::format("the bytes of {} do not match its shape and type", name));
      }
      result.entries_[name] = {info, data_start + begin};
    }
  } catch (const Json::exception& error) {
    reject(path, "its header is damaged: " + json_error_text(error));
  }

  std::ranges::sort(ranges);
  int64_t covered = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin != covered) reject(path, "its tensors overlap or leave a gap");
    covered = end;
  }
  const int64_t size = result.file_.size();
  if (size != data_start + covered) {
    reject(path, fmt::format("{}: it has {} but its header describes {}",
                             size < data_start + covered ? "truncated" : "damaged", counted(size, "byte"),
                             format_count(data_start + covered)));
  }
  return result;
}

SafetensorsFile SafetensorsFile::create(const fs::path& path, std::vector<TensorInfo> tensors) {
  // Widest first, which keeps every tensor aligned.
  std::ranges::stable_sort(tensors, std::greater(), [](const TensorInfo& info) { return bits_per_element(info.type); });
  SafetensorsFile result(File(path, File::Mode::kCreate));
  const std::string header = safetensors_header(tensors);
  result.file_.append(header);
  for (int64_t offset = std::ssize(header); const TensorInfo& info : tensors) {
    result.entries_[info.name] = {info, offset};
    offset += info.bytes();
  }
  return result;
}

void SafetensorsFile::read(const std::string& name, int64_t first_byte, std::span<std::byte> bytes) const {
  file_.read_at(locate(name, first_byte, bytes.size()), bytes);
}

void SafetensorsFile::write(const std::string& name, int64_t first_byte, std::span<const std::byte> bytes) const {
  file_.write_at(locate(name, first_byte, bytes.size()), bytes);
}

int64_t SafetensorsFile::locate(const std::string& name, int64_t first_byte, size_t count) const {
  const Entry& entry = entries_.at(name);
  expect(first_byte >= 0 && first_byte + static_cast<int64_t>(count) <= entry.info.bytes(), "bytes inside the tensor");
  return entry.offset + first_byte;
}

}  // namespace shardtune::weights
