#!/usr/bin/env bash
# Writes the settings of a tiny Llama, whose tokens are the words and single characters of some files.
# usage: make_tiny_model.sh FOLDER FILE...
set -euo pipefail
folder=$1
shift

vocabulary='"<unk>": 0, "</s>": 1'
size=2
while IFS= read -r token; do
  vocabulary+=", \"$token\": $size"
  size=$((size + 1))
done < <(LC_ALL=C grep -ohE ' ?[[:alpha:]_]+| ?[^[:alpha:]_ "\\]' "$@" | LC_ALL=C sort -u)

mkdir -p "$folder"
cat >"$folder/config.json" <<END
{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": $size, "hidden_size": 128,
 "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 4, "eos_token_id": 1}
END
echo '{"eos_token": "</s>", "unk_token": "<unk>"}' >"$folder/tokenizer_config.json"
cat >"$folder/tokenizer.json" <<END
{"version": "1.0", "added_tokens": [], "normalizer": null, "post_processor": null, "decoder": {"type": "Fuse"},
 "pre_tokenizer": {"type": "Split", "pattern": {"Regex": " ?[A-Za-z_]+| ?[^ ]"}, "behavior": "Isolated", "invert": false},
 "model": {"type": "BPE", "unk_token": "<unk>", "ignore_merges": true, "merges": [], "vocab": {$vocabulary}}}
END
