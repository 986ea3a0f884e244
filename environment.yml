# What building and running shardtune needs. Linters and test oracles are in envs/.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_linux-64=14
  - sysroot_linux-64=2.28  # The oldest glibc that oneDNN runs on. `run` checks for the same version.
  - cmake>=3.28
  - ninja
  - ccache
  - libtorch=2.14.*=cpu_mkl*
  - onednn=3.13.*=omp*
  - libhwy=1.4
  - libarrow=25.*=*cpu
  - libparquet=25.*=*cpu
  - libiconv=1
  - libarchive=3
  - nlohmann_json=3.12
  - oniguruma=6.9
  - libutf8proc=2
  - yaml-cpp=0.8
  - cli11=2
  - fmt
  - libcurl=8
  - openssl=3
  - libgrpc=1.82
  - cpp-httplib=0.43
  - llama.cpp=9222=cpu*
  - gtest
  - benchmark=1.9
