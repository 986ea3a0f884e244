// H2O LLM Studio's conversations: each row is one exchange, and names the row before it.
#include <algorithm>
#include <unordered_map>
#include <utility>

#include "base/quantity.h"
#include "base/random.h"
#include "data/read/cells.h"
#include "data/read/row_limits.h"
#include "data/read/table.h"
#include "data/scratch_file.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr int64_t kNone = -1;

std::string id_in(const Json& cells, const std::string& column, std::string_view key) {
  const std::optional<std::string> name = find_column(cells, column);
  if (!name) {
    throw InputError("there is no column {}, only {}; name the right one with {}", excerpt(column), column_list(cells),
                     key);
  }
  return as_name(text_cell(cells, *name));
}

// A parent may come after its child, so all rows are first copied to a scratch file.
class ChainTable final : public Table {
 public:
  ChainTable(Table& rows, const DataOptions& options) : first_row_(rows.first_row()), options_(options) {
    Appender copy(file_);
    std::unordered_map<std::string, int64_t> indices;
    std::vector<std::string> parents;
    while (std::optional<Row> row = rows.next()) {
      at_place(row->place, [&] {
        const Json& cells = row->parsed();
        const bool is_alone = options.may_lack_context && !find_column(cells, options.parent);
        parents.push_back(is_alone ? "" : id_in(cells, options.parent, "data.parent"));
        const std::string id =
            is_alone && !find_column(cells, options.id_column()) ? "" : id_in(cells, options.id_column(), "data.id");
        if (const auto [first, is_new] = indices.emplace(id, links_.size()); !is_new && !id.empty()) {
          throw InputError("the id {} is also that of {}; give each row its own", excerpt(id),
                           links_[first->second].place.text());
        }
        std::string bytes;
        Json::to_cbor(cells, bytes);
        links_.push_back({row->place, copy.size(), bytes.size()});
        copy.add(bytes);
      });
    }
    copy.flush();
    notes_ = rows.notes();
    int64_t orphans = 0;
    for (size_t i = 0; i < links_.size(); ++i) {
      const auto parent = indices.find(parents[i]);
      if (parents[i].empty()) continue;
      if (parent == indices.end()) {
        ++orphans;
      } else {
        links_[i].parent = parent->second;
        links_[parent->second].has_child = true;
      }
    }
    if (orphans > 0)
      notes_.push_back(fmt::format("began a chain at {} whose parent is not there", counted(orphans, "row")));
    for (const Link& link : links_) check(link);
  }

  std::optional<Row> next() override {
    while (next_ < links_.size() && options_.only_leaves && links_[next_].has_child) ++next_;
    if (next_ == links_.size()) return std::nullopt;
    const Link& last = links_[next_++];
    Row row{.place = last.place, .cells = cells_of(last), .bytes = last.bytes};
    for (int64_t index = last.parent; index != kNone; index = links_[index].parent) {
      row.earlier.push_back(cells_of(links_[index]));
      row.bytes += links_[index].bytes;
    }
    std::ranges::reverse(row.earlier);
    row.root = root_of(last).place;
    if (options_.chain_seed) augment(row, RandomStream(*options_.chain_seed).at("chains").at(next_));
    return row;
  }

  int64_t first_row() const override { return first_row_; }
  double share_read() const override { return static_cast<double>(next_) / static_cast<double>(links_.size() + 1); }
  std::vector<std::string> notes() const override { return notes_; }

 private:
  struct Link {
    Place place;
    int64_t offset = 0;
    size_t bytes = 0;
    int64_t parent = kNone;
    bool has_child = false;
  };

  const Link& root_of(const Link& link) const {
    const Link* root = &link;
    while (root->parent != kNone) root = &links_[root->parent];
    return *root;
  }

  void augment(Row& row, RandomStream random) const {
    std::vector<Json> kept;
    for (uint64_t draw = 2; Json& cells : row.earlier) {
      if (random.uniform(draw++) >= options_.skip_parent) kept.push_back(std::move(cells));
    }
    row.earlier = std::move(kept);
    const Link& stranger = links_[random.bits(1) % links_.size()];
    if (random.uniform(0) >= options_.random_parent ||
        std::ranges::binary_search(options_.held_out, root_of(stranger).place.hash()))
      return;
    if (row.earlier.empty()) row.earlier.emplace_back();
    row.earlier.front() = cells_of(stranger);
    row.bytes += stranger.bytes;
  }

  void check(const Link& last) const {
    size_t bytes = last.bytes;
    size_t count = 0;
    for (int64_t index = last.parent; index != kNone; index = links_[index].parent) {
      if (&links_[index] == &last)
        throw InputError("{}: the row is its own ancestor; end the cycle", last.place.text());
      if (++count > kMaxChainLinks) {
        throw InputError("{}: its parents form a cycle, or a chain of over {} links; shorten it", last.place.text(),
                         kMaxChainLinks);
      }
      bytes += links_[index].bytes;
    }
    if (bytes > kMaxRowBytes)
      throw InputError("{}: the chain is larger than {}; shorten it", last.place.text(), format_bytes(kMaxRowBytes));
  }

  Json cells_of(const Link& link) const {
    std::string bytes(link.bytes, '\0');
    file_.read_at(link.offset, std::as_writable_bytes(std::span(bytes)));
    return Json::from_cbor(bytes);
  }

  int64_t first_row_;
  DataOptions options_;
  File file_ = scratch_file();
  std::vector<Link> links_;
  std::vector<std::string> notes_;
  size_t next_ = 0;
};

}  // namespace

std::unique_ptr<Table> follow_chains(Table& rows, const DataOptions& options) {
  return std::make_unique<ChainTable>(rows, options);
}

}  // namespace shardtune::data
