// Each kernel, at the sizes of a micro-batch of 2 x 512 tokens in the SmolLM2-135M shape.
#include "trial.h"

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  shardtune::ops::add_matmuls();
  shardtune::ops::add_token_mixers();
  shardtune::ops::add_mlps();
  shardtune::ops::add_elementwise();
  shardtune::ops::add_heads();
  benchmark::RunSpecifiedBenchmarks();
}
