#pragma once

#include <string>
#include <string_view>

namespace shardtune::quorum {

// What a job's replicas and its lighthouse may share. It never travels; only proofs of it do.
class Secret {
 public:
  static constexpr const char* kVariable = "SHARDTUNE_SECRET";

  static Secret from_environment();

  Secret() = default;
  explicit Secret(std::string text) : text_(std::move(text)) {}

  bool is_set() const { return !text_.empty(); }

  // The message's HMAC-SHA256, in hexadecimal. Without a secret anyone can make it.
  std::string prove(std::string_view message) const;
  bool accepts(std::string_view message, std::string_view proof) const;

 private:
  std::string text_;
};

}  // namespace shardtune::quorum
