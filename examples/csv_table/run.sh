#!/usr/bin/env bash
source "$(dirname "$0")/../common.sh"
python "$example/make_data.py"

fedwarden init -d coordinator --model mlp --validation validation.csv --label readmitted \
  --rounds "${ROUNDS:-20}" --min-clients 5 --port "${PORT:-7400}"

sites="north south east west island"
run_federation --data "{site}.csv" --eval-data "{site}-test.csv"

fedwarden status -d coordinator
fedwarden predict model.safetensors --data new.csv --output predictions.csv
