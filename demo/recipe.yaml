# Teaches a small chat model to answer with SQL for tables that it has never seen. `./run demo` runs this.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/demo/run
data:
  train: runs/demo/train.csv
train:
  batch: 8
optimizer:
  lr: 1e-3
  warmup_steps: 4
lora:
  rank: 16
