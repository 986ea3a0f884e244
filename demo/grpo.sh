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
"$program" sample sums | sed -n -e "1w $work/test.csv" -e "2~7{w $work/test.csv" -e 'd}' -e p >"$work/train.csv"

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
