# Only the part of ggml that has the file format and the quantisers, and none of its back ends.
find_library(GGML_BASE_LIBRARY ggml-base REQUIRED)
shardtune_layer(export USES model data text weights hub LINKS absl::strings ${GGML_BASE_LIBRARY})
