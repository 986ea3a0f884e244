#pragma once

#include <string>
#include <vector>

#include "export/gguf/metadata.h"
#include "export/model_plan.h"

namespace shardtune::exporting::gguf {

struct Tensor {
  TensorPlan plan;
  std::string name;  // In llama.cpp.
  bool is_head = false;
  // transformers rotates element j of a head with j + size / 2, and llama.cpp's Llama with its neighbour. For a tensor
  // whose rows must be interleaved to make up for that, the size of a head; otherwise 0.
  int64_t interleaved_head = 0;
};

struct Architecture {
  int64_t vocabulary = 0;
  std::vector<Tensor> tensors;
};

// Describes the model in llama.cpp's terms. Throws InputError for whatever that would compute otherwise.
Architecture describe_architecture(const ModelPlan& model, Metadata& metadata);

}  // namespace shardtune::exporting::gguf
