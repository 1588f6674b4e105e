#!/usr/bin/env bash
source "$(dirname "$0")/../common.sh"

model=$example/model.py:build
fedwarden init -d coordinator --model "$model" --validation "$example/messages.py:load_validation" \
  --classes billing,fraud,login --rounds "${ROUNDS:-3}" --min-clients 3 --port "${PORT:-7400}" \
  --set training.optimizer=adam --set training.learning_rate=0.003 --set training.batch_size=8

sites="north south east"
run_federation --model "$model" --data "$example/messages.py:load_{site}"
