#!/usr/bin/env bash
source "$(dirname "$0")/../common.sh"
python "$example/make_data.py"

model=$example/model.py:build
task=$example/task.py:ScreeningTask
fedwarden init -d coordinator --model "$model" --task "$task" --validation validation.npz \
  --rounds "${ROUNDS:-4}" --min-clients 3 --port "${PORT:-7400}" \
  --set training.learning_rate=0.2 # focal loss has small gradients

# The coordinator never sends code, so each site has its own copy of both files.
sites="north south east"
run_federation --model "$model" --task "$task" --data "{site}.npz"
