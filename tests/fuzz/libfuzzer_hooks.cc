// A target under libFuzzer. The last argument, if it is a folder, is the corpus, and gets the seeds.
#include <fmt/format.h>

#include "fuzz/target.h"

namespace fuzz = shardtune::fuzz;

// NOLINTBEGIN(readability-identifier-naming,readability-non-const-parameter): libFuzzer fixes these signatures.
extern "C" {

size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::filesystem::path corpus = (*argv)[*argc - 1];
  if (!is_directory(corpus)) return 0;
  for (int index = 0; const std::string& seed : fuzz::seeds())
    shardtune::File(corpus / fmt::format("seed-{}", index++), shardtune::File::Mode::kCreate).append(seed);
  return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned int seed) {
  if (seed % 3 == 0) return LLVMFuzzerMutate(data, size, max_size);
  auto* const text = reinterpret_cast<char*>(data);
  return fuzz::mutated({text, size}, seed).copy(text, max_size);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  fuzz::accepts({reinterpret_cast<const char*>(data), size});
  return 0;
}
}
// NOLINTEND(readability-identifier-naming,readability-non-const-parameter)
