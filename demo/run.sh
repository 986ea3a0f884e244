#!/usr/bin/env bash
# Fine-tunes a small model on two ranks, and scores it on held-out questions before and after.
# usage: run.sh PATH_TO_SHARDTUNE    It works in runs/demo under the current folder, which it replaces.
set -euo pipefail
program=$1
here=$(dirname "${BASH_SOURCE[0]}")
work=runs/demo
model=HuggingFaceTB/SmolLM2-135M-Instruct
overrides=()
# Each rank needs a GPU of its own.
if [[ $(nvidia-smi --list-gpus 2>/dev/null | grep -c ^GPU) == 1 ]]; then ranks=1; else ranks=2; fi

heading() { printf '\n== %s\n' "$*"; }
score() { "$program" eval "$1" "data.validation=$work/test.csv" --exact-match --show 4; }

rm -rf "$work"
mkdir -p "$work"
"$program" sample sql | sed -n -e "1,33w $work/test.csv" -e '1p;34,$p' >"$work/train.csv"

heading "Fetching $model"
if ! "$program" data "$here/recipe.yaml" >/dev/null; then
  heading "The model cannot be fetched from the Hub, so a tiny one is trained from scratch instead"
  bash "$here/make_tiny_model.sh" "$work/tiny" "$work/train.csv" "$work/test.csv"
  overrides=("model=$work/tiny" train.from_scratch=true lora.rank=0)
  # A run at the rate 0 saves the random weights, to be scored.
  model=$("$program" train "$here/recipe.yaml" "${overrides[@]}" "output=$work/random" optimizer.lr=0 train.steps=1)
  overrides+=(train.epochs=30 optimizer.lr=2e-3)
fi

heading "Before training, on held-out questions"
score "$model" | tee "$work/before.txt"

heading "Training"
result=$("$program" train "$here/recipe.yaml" "${overrides[@]}" --nproc "$ranks")

heading "After training, on the same questions"
score "$result" | tee "$work/after.txt"

heading "Result"
echo "before: $(tail -n 1 "$work/before.txt")"
echo " after: $(tail -n 1 "$work/after.txt")"
printf 'Ask it yourself: %q generate %s --prompt "%s"\n' "$program" "$result" "SQL: How many books have a length above 300?"
