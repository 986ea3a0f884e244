# llama.cpp compiled for the CPU at hand, for `./run bench sampling`. conda-forge's build uses only SSE3.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pip
  - pip:
      - --no-cache-dir  # A wheel that pip kept may have been compiled for another CPU.
      - llama-cpp-python==0.3.38
