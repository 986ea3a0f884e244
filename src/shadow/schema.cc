#include "shadow/schema.h"

#include <algorithm>

#include "base/json.h"

namespace shardtune::shadow {

std::vector<Range> merged(std::vector<Range> ranges) {
  std::ranges::sort(ranges, {}, &Range::first);
  std::vector<Range> result;
  for (const Range& range : ranges) {
    if (range.count == 0) continue;
    if (result.empty() || result.back().first + result.back().count < range.first) result.push_back(range);
    result.back().count = std::max(result.back().count, range.first + range.count - result.back().first);
  }
  return result;
}

Range overlap(Range one, Range other) {
  const int64_t first = std::max(one.first, other.first);
  return {first, std::max<int64_t>(std::min(one.first + one.count, other.first + other.count) - first, 0)};
}

std::vector<Range> gaps_in(Range whole, std::vector<Range> ranges) {
  std::vector<Range> gaps;
  int64_t covered = whole.first;
  const auto add_gap_up_to = [&](int64_t end) {
    if (const Range gap = overlap(whole, {covered, end - covered}); gap.count > 0) gaps.push_back(gap);
  };
  for (const Range& range : merged(std::move(ranges))) {
    add_gap_up_to(range.first);
    covered = std::max(covered, range.first + range.count);
  }
  add_gap_up_to(whole.first + whole.count);
  return gaps;
}

Schema::Schema(std::vector<Tensor> tensors, std::vector<std::optional<ops::Code>> codes, bool portable)
    : tensors_(std::move(tensors)), codes_(std::move(codes)), portable_(portable) {
  for (const Tensor& each : tensors_) starts_.push_back(starts_.back() + each.elements);
  for (int vector = 0; vector <= gradient(); ++vector) {
    for (int index = 0; index < std::ssize(tensors_); ++index)
      offsets_.push_back(offsets_.back() + bytes_for(index, vector, tensors_[index].elements));
  }
}

Schema Schema::parse(const std::string& text) {
  const Json json = Json::parse(text);
  std::vector<Tensor> tensors;
  for (const Json& each : json.at("tensors")) tensors.push_back({each.at(0), each.at(1), each.at(2), each.at(3)});
  std::vector<std::optional<ops::Code>> codes;
  for (const Json& code : json.at("codes"))
    codes.push_back(code.is_null() ? std::nullopt : std::optional(code.get<ops::Code>()));
  return {std::move(tensors), std::move(codes), json.at("portable").get<bool>()};
}

std::string Schema::text() const {
  Json json = {{"tensors", Json::array()}, {"codes", Json::array()}, {"portable", portable_}};
  for (const Tensor& each : tensors_)
    json["tensors"].push_back({each.elements, each.is_coded, each.second_rate, each.is_carried});
  for (const std::optional<ops::Code>& code : codes_) json["codes"].push_back(code ? Json(*code) : Json());
  return json.dump();
}

std::vector<Slice> Schema::slices_in(Range range) const {
  expect(range.first >= 0 && range.first + range.count <= starts_.back(), "elements of the trained tensors");
  std::vector<Slice> slices;
  auto index = static_cast<int>(std::ranges::upper_bound(starts_, range.first) - starts_.begin()) - 1;
  for (; starts_[index] < range.first + range.count; ++index) {
    const Range shared = overlap(range, {starts_[index], tensors_[index].elements});
    slices.push_back({index, {shared.first - starts_[index], shared.count}});
  }
  return slices;
}

bool Schema::has(int tensor, int vector) const {
  return !tensors_[tensor].is_carried || vector == 0 || vector == gradient();
}

std::optional<ops::Code> Schema::code_of(int tensor, int vector) const {
  return tensors_[tensor].is_coded && vector > 0 && vector < gradient() ? codes_[vector - 1] : std::nullopt;
}

int64_t Schema::bytes_for(int tensor, int vector, int64_t elements) const {
  if (!has(tensor, vector)) return 0;
  return shard::in_code(code_of(tensor, vector), {0, elements}).count * ops::bytes_of(ops::DType::kF32);
}

Range Schema::bytes_of(const Slice& slice, int vector) const {
  return {offsets_[vector * tensors_.size() + slice.tensor] + bytes_for(slice.tensor, vector, slice.range.first),
          bytes_for(slice.tensor, vector, slice.range.count)};
}

std::vector<Range> Schema::bytes_of(Range range) const {
  std::vector<Range> bytes;
  for (const Slice& slice : slices_in(range)) {
    for (int vector = 0; vector <= gradient(); ++vector) bytes.push_back(bytes_of(slice, vector));
  }
  return merged(std::move(bytes));
}

}  // namespace shardtune::shadow
