# What clang-tidy needs to read the two files that only the CUDA build compiles.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-version=13
  - cuda-cudart-dev_linux-64
  - cuda-crt-dev_linux-64
  - nccl
