#!/usr/bin/env bash
# Trains a small model with GRPO, and scores it on held-out sums before and after.
# usage: grpo.sh PATH_TO_SHARDTUNE [SEED]    It works in runs/demo-grpo under the current folder, which it replaces.
set -euo pipefail
program=$1
seed=${2:-0}
here=$(dirname "${BASH_SOURCE[0]}")
work=runs/demo-grpo
model=HuggingFaceTB/SmolLM2-135M-Instruct

heading() { printf '\n== %s\n' "$*"; }

score() {
  "$program" eval "$1" "data.validation=$work/test.csv" objective.name=grpo objective.reward=number \
    objective.max_tokens=16 --show 4
}

# Every seventh sum is held out, whatever the seed.
rm -rf "$work"
mkdir -p "$work"
echo question,answer | tee "$work/train.csv" >"$work/test.csv"
for ((i = 0; i < 720; i++)); do
  left=$((10 + i * 37 % 90)) right=$((2 + i / 90))
  if ((i % 7 == 0)); then split="test"; else split=train; fi
  echo "What is $left + $right?,$((left + right))" >>"$work/$split.csv"
done

heading "Before training, on held-out sums"
score "$model" | tee "$work/before.txt"

heading "Training with the seed $seed"
result=$("$program" train "$here/grpo.yaml" "seed=$seed")

heading "After training, on the same sums"
score "$result" | tee "$work/after.txt"

heading "Result"
echo "before: $(tail -n 1 "$work/before.txt")"
echo " after: $(tail -n 1 "$work/after.txt")"
printf 'See what it wrote as it learnt: %q studio\n' "$program"
