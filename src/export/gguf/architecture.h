#pragma once

#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "export/gguf/metadata.h"
#include "export/model_plan.h"

namespace shardtune::exporting::gguf {

// A tensor of the file. Whatever its shape, it is stored and quantised as rows of its last dimension.
struct Tensor {
  int64_t rows() const { return std::reduce(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies()); }
  int64_t cols() const { return shape.back(); }

  std::string name;
  std::vector<int64_t> shape;  // As PyTorch would give it.
  int64_t layer = -1;          // Negative outside the layers.
};

// What each matrix of a stored tensor gives to one tensor of the file, where their shares follow each other.
struct Share {
  size_t tensor = 0;
  int64_t first_element = 0;         // Where the first matrix's goes.
  bool transposes = false;           // The matrix, before rows and columns are taken from it.
  std::vector<int64_t> rows;         // Those that it takes, in their new order. Empty for all, as they are.
  std::vector<int64_t> columns;      // Likewise.
  float (*change)(float) = nullptr;  // Of each value. Only for a tensor that stays in fp32.
};

// A tensor of the model, seen as one or more matrices [rows, cols].
struct Input {
  TensorPlan plan;
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<Share> shares;
};

struct Architecture {
  std::vector<Tensor> tensors;  // Layer by layer.
  std::vector<Input> inputs;
  int64_t vocabulary = 0;

  // llama-quantize's choices depend on these.
  int64_t layers = 0;
  int64_t experts = 0;
  bool counts_as_70b = false;
};

// Describes the model in llama.cpp's terms. Throws InputError for whatever that would compute otherwise.
Architecture describe_architecture(const ModelPlan& model, Metadata& metadata);

}  // namespace shardtune::exporting::gguf
