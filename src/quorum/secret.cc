#include "quorum/secret.h"

#include <fmt/ranges.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>

#include <array>

#include "base/environment.h"
#include "base/error.h"

namespace shardtune::quorum {

Secret Secret::from_environment() { return Secret(environment_variable(kVariable).value_or("")); }

std::string Secret::prove(std::string_view message) const {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> code{};
  const auto* bytes = reinterpret_cast<const unsigned char*>(message.data());
  expect(HMAC(EVP_sha256(), text_.data(), static_cast<int>(text_.size()), bytes, message.size(), code.data(),
              nullptr) != nullptr,
         "OpenSSL to compute an HMAC");
  return fmt::format("{:02x}", fmt::join(code, ""));
}

bool Secret::accepts(std::string_view message, std::string_view proof) const {
  const std::string right = prove(message);
  return proof.size() == right.size() && CRYPTO_memcmp(proof.data(), right.data(), right.size()) == 0;
}

}  // namespace shardtune::quorum
