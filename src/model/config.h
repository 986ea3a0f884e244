#pragma once

#include <cstdint>
#include <vector>

#include "base/file.h"
#include "ops/matrix.h"

namespace shardtune::model {

// The decoder as a model's config.json describes it.
struct Config {
  // Throws InputError for a file that is damaged or describes something else.
  static Config read(const fs::path& file);

  int64_t query_width() const { return heads * head_dim; }
  int64_t key_width() const { return key_heads * head_dim; }

  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_dim = 0;
  int64_t max_positions = 0;
  float norm_eps = 0;
  bool tied = false;
  bool attention_bias = false;
  bool mlp_bias = false;
  double attention_dropout = 0;
  double initializer_range = 0;
  ops::DType stored = ops::DType::kF32;  // What the file says of the weights, which have the last word.
  std::vector<float> rope_frequencies;   // head_dim / 2 of them, already scaled.
};

}  // namespace shardtune::model
