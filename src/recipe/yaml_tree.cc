#include "recipe/yaml_tree.h"

#include <unistd.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <limits>
#include <map>
#include <sstream>

#include "base/error.h"

namespace shardtune::recipe {
namespace {

using Kind = YamlNode::Kind;

// yaml-cpp decodes the escapes \N and \_, which PyYAML writes for U+0085 and the no-break space, to one byte each.
std::string with_escapes_mended(std::string_view scalar) {
  std::string text;
  int continuations = 0;
  for (const char c : scalar) {
    if (continuations == 0 && (c == '\x85' || c == '\xA0')) text += '\xC2';
    continuations = std::max(continuations > 0 ? continuations - 1 : std::countl_one(static_cast<uint8_t>(c)) - 1, 0);
    text += c;
  }
  return text;
}

// Text copied from a web page or a word processor has these. To YAML they are letters.
struct FalseSpace {
  std::string_view bytes;
  std::string_view name;
};

constexpr auto kFalseSpaces = std::to_array<FalseSpace>({{"\u00a0", "a no-break space (U+00A0)"},
                                                         {"\u2002", "an en space (U+2002)"},
                                                         {"\u2003", "an em space (U+2003)"},
                                                         {"\u2007", "a figure space (U+2007)"},
                                                         {"\u2009", "a thin space (U+2009)"},
                                                         {"\u200b", "a zero-width space (U+200B)"},
                                                         {"\u202f", "a narrow no-break space (U+202F)"},
                                                         {"\u3000", "an ideographic space (U+3000)"},
                                                         {"\ufeff", "a byte-order mark (U+FEFF)"}});

// Whether one stands where a space would have ended this unquoted scalar. Inside a sentence they are left alone.
bool is_joined_by_false_space(std::string_view scalar, bool follows_key) {
  return std::ranges::any_of(kFalseSpaces, [&](const FalseSpace& space) {
    const auto has = [&](std::string_view before, std::string_view after) {
      return scalar.find(fmt::format("{}{}{}", before, space.bytes, after)) != std::string_view::npos;
    };
    return scalar.find(space.bytes) != std::string_view::npos &&
           (scalar.starts_with(space.bytes) || scalar.ends_with(space.bytes) || has("", "#") ||
            (!follows_key && (has(":", "") || has("-", ""))));
  });
}

// Throws for the first on these lines of `text`, if there is any.
void refuse_false_space(const YamlTree& tree, std::string_view text, int first_line, int last_line) {
  for (int number = 1; number <= last_line && !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(line.size() + 1);
    for (const FalseSpace& space : kFalseSpaces) {
      if (number < first_line || line.find(space.bytes) == std::string_view::npos) continue;
      throw InputError("{}: this line has {}, which YAML takes for a letter; type a plain space, or quote the text",
                       tree.place(number), space.name);
    }
  }
}

// Built from events because YAML::Load drops whatever follows the first document, and YAML::LoadAll never returns
// from a stray comma.
class TreeBuilder : public YAML::EventHandler {
 public:
  TreeBuilder(const YamlTree& tree, std::string_view text, std::deque<YamlNode>& nodes)
      : tree_(tree), text_(text), nodes_(nodes) {}

  int last_line() const { return nodes_.empty() ? 1 : nodes_.back().line; }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add(Kind::kNull, mark, "?", anchor); }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const YamlNode* node = anchors_.at(anchor);
    if (std::ranges::count(open_, node) > 0) throw YAML::ParserException(mark, "an alias stands inside its own anchor");
    attach(*node, mark);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    const int line = mark.line + 1;
    if (tag == "?" && is_joined_by_false_space(value, follows_key(line)))
      refuse_false_space(tree_, text_, line, std::numeric_limits<int>::max());
    add(Kind::kScalar, mark, tag, anchor, with_escapes_mended(value));
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open_.push_back(&add(Kind::kList, mark, tag, anchor));
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open_.push_back(&add(Kind::kMap, mark, tag, anchor));
  }
  void OnSequenceEnd() override { open_.pop_back(); }
  void OnMapEnd() override { open_.pop_back(); }

 private:
  bool follows_key(int line) const {
    if (open_.empty() || open_.back()->kind != Kind::kMap) return false;
    return open_.back()->children.size() % 2 == 1 && open_.back()->children.back()->line == line;
  }

  // Walks an alias's nodes again, as a reader will. The limits keep that short.
  void count(const YamlNode& node, size_t depth, int line) {
    bytes_ += std::ssize(node.text);
    if (++values_ > kMostValues || bytes_ > kMostBytes) refuse_size(tree_.place(line));
    if (depth > kDeepest)
      throw InputError("{}: a recipe may be nested {} deep; make it flatter", tree_.place(line), kDeepest);
    for (const YamlNode* child : node.children) count(*child, depth + 1, line);
  }

  void attach(const YamlNode& node, const YAML::Mark& mark) {
    count(node, open_.size(), mark.line + 1);
    if (!open_.empty()) open_.back()->children.push_back(&node);
  }

  YamlNode& add(Kind kind, const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                std::string text = "") {
    if (tag != "?" && tag != "!" && !tag.starts_with("tag:yaml.org,2002:")) {
      throw YAML::ParserException(mark, "the tag " + tag + " means nothing in a recipe");
    }
    if (open_.empty() && !nodes_.empty() && kind != Kind::kNull) {
      throw YAML::ParserException(mark, "a second document starts here, but a recipe is one");
    }
    YamlNode& node = nodes_.emplace_back(YamlNode{.kind = kind, .line = mark.line + 1, .text = std::move(text)});
    if (anchor != YAML::NullAnchor) anchors_[anchor] = &node;
    attach(node, mark);
    return node;
  }

  const YamlTree& tree_;
  std::string_view text_;
  std::deque<YamlNode>& nodes_;
  std::vector<YamlNode*> open_;
  std::map<YAML::anchor_t, const YamlNode*> anchors_;
  int64_t values_ = 0;
  int64_t bytes_ = 0;
};

// It may be a pipe, whose size is not known beforehand.
std::string start_of(const fs::path& path) {
  const File file(path, File::Mode::kRead);
  std::string contents(kMostBytes + 1, '\0');
  size_t size = 0;
  while (const ssize_t moved = read(file.descriptor(), contents.data() + size, contents.size() - size)) {
    if (moved < 0 && errno != EINTR) throw RunError("cannot read {}: {}", path.string(), std::strerror(errno));
    size += std::max<ssize_t>(moved, 0);
  }
  contents.resize(size);
  return contents;
}

}  // namespace

void refuse_size(const std::string& place) {
  throw InputError(
      "{}: a recipe may have {} values and 1 MiB, with its aliases and references written out; make it smaller", place,
      kMostValues);
}

// The file's lines, each ended by a line feed. yaml-cpp misreads some of what this refuses without a word.
std::string YamlTree::checked_text(std::string_view contents) const {
  if (contents.find_first_of(std::string_view("\0\4", 2)) != std::string::npos) {
    throw InputError("{}: a recipe is YAML text in UTF-8, but this file is binary or UTF-16", origin_);
  }
  if (std::ssize(contents) > kMostBytes) refuse_size(origin_);
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::string_view rest = contents;
  if (rest.starts_with(kByteOrderMark)) rest.remove_prefix(kByteOrderMark.size());
  std::string text;
  for (int number = 1; !rest.empty(); ++number) {
    const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
    rest.remove_prefix(line.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<size_t>(rest.size(), 1));
    const size_t indent = line.find_first_not_of(" \t");
    if (indent != std::string_view::npos && line[indent] != '#' && line.find('\t') < indent) {
      throw InputError("{}: this line is indented with a tab; YAML needs spaces", place(number));
    }
    text.append(line).append("\n");
  }
  return text;
}

YamlTree::YamlTree(const fs::path& file) : YamlTree(start_of(file), file.string()) {}

YamlTree::YamlTree(std::string_view contents, std::string origin) : origin_(std::move(origin)) {
  const std::string text = checked_text(contents);
  const auto lines = static_cast<int>(std::ranges::count(text, '\n'));
  // Without this end marker, yaml-cpp lets a quote that is never closed swallow the rest of the file.
  std::istringstream stream(text + "...\n");
  TreeBuilder builder(*this, text, nodes_);
  try {
    YAML::Parser parser(stream);
    // Every document takes a line at least, so with more of them the parser is stuck.
    for (int documents = 0; parser.HandleNextDocument(builder); ++documents) {
      if (documents > lines) throw InputError("{}: invalid YAML: a stray comma", place(builder.last_line()));
    }
  } catch (const YAML::Exception& error) {
    // What is never closed fails at the end of the file, and is better sought after the last thing that was read.
    const bool unclosed = error.mark.line >= lines;
    const bool open_quote = unclosed && error.msg == YAML::ErrorMsg::DOC_IN_SCALAR;
    if (!open_quote) refuse_false_space(*this, text, builder.last_line(), error.mark.line + 1);
    throw InputError("{}: invalid YAML: {}", place(unclosed ? builder.last_line() : error.mark.line + 1),
                     open_quote ? "a quote here or below is never closed" : error.msg);
  }
  if (nodes_.empty()) nodes_.emplace_back();
}

std::string YamlTree::place(int line) const {
  return origin_.starts_with("override '") ? origin_ : fmt::format("{}, line {}", origin_, line);
}

}  // namespace shardtune::recipe
