#include "fuzz/target.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"
#include "base/random.h"

namespace shardtune::fuzz {
namespace {

using Words = std::vector<std::string_view>;

constexpr std::array<std::string_view, 16> kExtremes = {"0",
                                                        "-1",
                                                        "2147483648",
                                                        "9223372036854775807",
                                                        "-9223372036854775808",
                                                        "1e999",
                                                        "0.5",
                                                        "null",
                                                        "\"\"",
                                                        "[[]]",
                                                        "{}",
                                                        "\xff",
                                                        "\xf0\x9f\x98\x80",
                                                        "true",
                                                        "nan",
                                                        {"\0", 1}};

bool is_in_word(unsigned char byte) { return std::isalnum(byte) != 0 || byte == '_' || byte >= 0x80; }

Words words_of(std::string_view text) {
  Words words;
  while (!text.empty()) {
    const size_t length = std::max<size_t>(std::ranges::find_if_not(text, is_in_word) - text.begin(), 1);
    words.push_back(text.substr(0, length));
    text.remove_prefix(length);
  }
  return words;
}

const Words& words_of_seeds() {
  static const std::vector<std::string> texts = seeds();
  static const Words words = [] {
    Words all;
    for (const std::string& text : texts) std::ranges::copy(words_of(text), std::back_inserter(all));
    return all;
  }();
  return words;
}

struct OwnFolder {
  OwnFolder() { create_folder(path); }
  OwnFolder(const OwnFolder&) = delete;
  OwnFolder& operator=(const OwnFolder&) = delete;
  ~OwnFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path path = fs::temp_directory_path() / fmt::format("shardtune-fuzz-{}", getpid());
};

}  // namespace

bool accepts(std::string_view input) {
  try {
    check(input);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

fs::path file_with(std::string_view name, std::string_view contents) {
  static const OwnFolder folder;
  fs::path file = folder.path / name;
  // Emptying a file in place makes some file systems flush it.
  fs::remove(file);
  File(file, File::Mode::kCreate).append(contents);
  return file;
}

std::string mutated(std::string_view input, uint64_t seed) {
  const RandomStream random(seed);
  uint64_t draws = 0;
  const auto below = [&](size_t limit) { return static_cast<ptrdiff_t>(random.bits(draws++) % limit); };
  const Words& known = words_of_seeds();
  Words words = words_of(input);
  if (words.empty()) return std::string(known[below(known.size())]);

  const auto at = words.begin() + below(words.size());
  auto from = known.begin() + below(known.size());
  switch (below(6)) {
    case 0:
      words.erase(at, at + std::min(1 + below(8), words.end() - at));
      break;
    case 1:
      words.insert(at, from, from + std::min(1 + below(24), known.end() - from));
      break;
    case 2:
      *at = kExtremes[below(kExtremes.size())];
      break;
    default:
      // A word for a word, and a sign for a sign.
      while (is_in_word(from->front()) != is_in_word(at->front())) from = known.begin() + below(known.size());
      *at = *from;
  }
  std::string result;
  for (const std::string_view word : words) result += word;
  return result;
}

}  // namespace shardtune::fuzz
