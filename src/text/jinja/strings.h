#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Python's operations on strings, for UTF-8. A character is a code point.
namespace shardtune::text::jinja {

struct Character {
  char32_t code = 0;
  size_t bytes = 0;
  bool valid = true;  // A broken byte reads as U+FFFD.
};

Character first_character(std::string_view text);
Character last_character(std::string_view text);
void append_character(std::string& out, char32_t code);

int64_t count_characters(std::string_view text);
size_t byte_offset(std::string_view text, int64_t characters);  // At most the text's size.
std::vector<std::string_view> split_characters(std::string_view text);

bool is_space(char32_t code);
bool is_letter(char32_t code);
bool is_decimal(char32_t code);
bool is_alphanumeric(char32_t code);
bool is_printable(char32_t code);

// These remove any of `characters`, or else white space.
std::string_view strip_left(std::string_view text, std::optional<std::string_view> characters = {});
std::string_view strip_right(std::string_view text, std::optional<std::string_view> characters = {});
std::string_view strip(std::string_view text, std::optional<std::string_view> characters = {});

// These cut at `separator`, or else at runs of white space. A negative `limit` allows any number of cuts.
std::vector<std::string_view> split(std::string_view text, std::optional<std::string_view> separator,
                                    int64_t limit = -1);
std::vector<std::string_view> split_from_right(std::string_view text, std::optional<std::string_view> separator,
                                               int64_t limit);
std::vector<std::string_view> split_lines(std::string_view text, bool keep_ends);

std::string replace(std::string_view text, std::string_view from, std::string_view to, int64_t limit = -1);
std::string repeat(std::string_view text, int64_t times);
std::string escape_html(std::string_view text);

}  // namespace shardtune::text::jinja
