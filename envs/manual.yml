# What turns docs/ into the pages of the studio's manual during the build. Nothing of it ends up in the program.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cmark-gfm
