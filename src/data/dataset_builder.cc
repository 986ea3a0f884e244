#include "data/dataset_builder.h"

#include <algorithm>

namespace shardtune::data {

bool DatasetBuilder::add(Sample whole, const std::function<std::string()>& place) {
  const Sample kept = whole.slice(0, max_length_);
  if (kept.trained_tokens() == 0) {
    ++(whole.trained_tokens() == 0 ? counts().nothing_to_train : counts().answer_cut_off);
    return false;
  }
  if (kept.size() < whole.size()) ++counts().cut;
  const TokenId largest = std::max(std::ranges::max(kept.input_ids), std::ranges::max(kept.labels));
  if (largest > dataset_.largest_id_.id) dataset_.largest_id_ = {largest, place()};
  dataset_.append(kept);
  return true;
}

}  // namespace shardtune::data
