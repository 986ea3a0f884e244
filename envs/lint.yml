channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-tools=22
  - shellcheck
