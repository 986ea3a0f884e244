# Teaches a small chat model to give a sum at once, from nothing but whether its own answers end in the right number.
# `./run demo grpo` runs this.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/demo-grpo/run
data:
  train: runs/demo-grpo/train.csv
  validation: runs/demo-grpo/test.csv
objective:
  name: grpo
  reward: number
  max_tokens: 16
train:
  batch: 4
  steps: 24
  eval_every: 12
lora:
  rank: 16
