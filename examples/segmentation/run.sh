#!/usr/bin/env bash
source "$(dirname "$0")/../common.sh"
python "$example/make_data.py"

model=$example/model.py:build
fedwarden init -d coordinator --model "$model" --validation validation.npz \
  --rounds "${ROUNDS:-15}" --min-clients 3 --port "${PORT:-7400}"

sites="north south east"
run_federation --model "$model" --data "{site}.npz"
