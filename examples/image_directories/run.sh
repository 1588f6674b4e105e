#!/usr/bin/env bash
source "$(dirname "$0")/../common.sh"
python "$example/make_data.py"

model=$example/model.py:build
fedwarden init -d coordinator --model "$model" --validation photos/validation \
  --input-shape 3x32x32 --rounds "${ROUNDS:-8}" --port "${PORT:-7400}" \
  --set training.optimizer=adam --set training.learning_rate=0.0005 --set training.epochs=2

# The coordinator never sends code, so each site has its own copy of the model's file.
sites="north south"
run_federation --model "$model" --data "photos/{site}"
