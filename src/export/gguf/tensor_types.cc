#include "export/gguf/tensor_types.h"

#include <algorithm>
#include <array>

#include "export/gguf/gguf_file.h"

namespace shardtune::exporting::gguf {
namespace {

constexpr std::array<FileType, kTypeNames.size()> kFileTypes = {{{GGML_TYPE_F32, 0},
                                                                 {GGML_TYPE_F16, 1},
                                                                 {GGML_TYPE_BF16, 32},
                                                                 {GGML_TYPE_Q8_0, 7},
                                                                 {GGML_TYPE_Q6_K, 18},
                                                                 {GGML_TYPE_Q5_K, 17},
                                                                 {GGML_TYPE_Q4_K, 15},
                                                                 {GGML_TYPE_Q4_0, 2}}};

bool mentions(const Tensor& tensor, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return tensor.name.find(word) != std::string::npos; });
}

// Vectors, norms, routers, convolutions and learned positions are small, and sensitive.
bool stays_exact(const Tensor& tensor) {
  return tensor.rows() == 1 || !tensor.name.ends_with("weight") ||
         mentions(tensor, {"_norm.weight", "ffn_gate_inp.weight", "ssm_conv1d", "shortconv.conv.weight",
                           "position_embd.weight", "per_layer_model_proj"});
}

bool makes_values(const Tensor& tensor) { return mentions(tensor, {"attn_v.weight", "attn_qkv.weight"}); }

// The first and last eighth of the layers, and every third between them.
bool gets_more_bits(int64_t index, int64_t count) {
  return index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2;
}

// A row must be whole blocks, which hold 256 weights in the K types and 32 in the others.
ggml_type fitting_type(ggml_type type, int64_t cols) {
  const auto fits = [&] { return cols % ggml_blck_size(type) == 0; };
  if (!fits() && type == GGML_TYPE_Q4_K) type = GGML_TYPE_Q5_0;
  if (!fits() && type == GGML_TYPE_Q5_K) type = GGML_TYPE_Q5_1;
  if (!fits() && type == GGML_TYPE_Q6_K) type = GGML_TYPE_Q8_0;
  return fits() ? type : GGML_TYPE_F16;
}

// Gives more bits to the matrices that lose most by rounding. It counts them, so it must see each once, layer by layer.
class Mixture {
 public:
  Mixture(const Architecture& model, ggml_type usual)
      : model_(model),
        usual_(usual),
        is_medium_(usual == GGML_TYPE_Q4_K || usual == GGML_TYPE_Q5_K),
        is_tied_(std::ranges::count(model.tensors, "output.weight", &Tensor::name) == 0),
        value_matrices_(std::ranges::count_if(model.tensors, makes_values)) {}

  ggml_type next(const Tensor& tensor) {
    if (tensor.name == "output.weight" || (is_tied_ && tensor.name.ends_with("token_embd.weight")))
      return usual_ == GGML_TYPE_Q8_0 ? usual_ : GGML_TYPE_Q6_K;
    // Beside Mixtral's eight experts, attention is small.
    if (model_.experts == 8) {
      if (makes_values(tensor) || mentions(tensor, {"attn_k.weight"})) return GGML_TYPE_Q8_0;
      if (mentions(tensor, {"attn_output.weight"}) && usual_ == GGML_TYPE_Q4_K) return GGML_TYPE_Q5_K;
    }
    if (is_medium_ && makes_values(tensor)) {
      if (gets_more_bits(values_seen_++, value_matrices_)) return GGML_TYPE_Q6_K;
      return model_.counts_as_70b ? GGML_TYPE_Q5_K : usual_;
    }
    if (is_medium_ && mentions(tensor, {"ffn_down"})) {
      const int64_t index = model_.experts > 1 ? tensor.layer : downs_seen_++;
      if (gets_more_bits(index, model_.layers)) return GGML_TYPE_Q6_K;
    }
    return usual_;
  }

 private:
  const Architecture& model_;
  ggml_type usual_;
  bool is_medium_;  // q4_k_m or q5_k_m.
  bool is_tied_;
  int64_t value_matrices_;
  int64_t values_seen_ = 0;
  int64_t downs_seen_ = 0;
};

}  // namespace

const FileType& FileType::named(std::string_view name) {
  return kFileTypes.at(std::ranges::find(kTypeNames, name) - kTypeNames.begin());
}

std::vector<ggml_type> choose_types(const Architecture& architecture, const FileType& file_type) {
  Mixture mixture(architecture, file_type.usual);
  std::vector<ggml_type> types;
  for (const Tensor& tensor : architecture.tensors) {
    if (stays_exact(tensor)) {
      types.push_back(GGML_TYPE_F32);
    } else if (ggml_is_quantized(file_type.usual)) {
      types.push_back(fitting_type(mixture.next(tensor), tensor.cols()));
    } else {
      types.push_back(file_type.usual);
    }
  }
  return types;
}

}  // namespace shardtune::exporting::gguf
