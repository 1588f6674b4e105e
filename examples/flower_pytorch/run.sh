#!/usr/bin/env bash
source "$(dirname "$0")/../common.sh"

python "$example/make_data.py"
fedwarden init -d coordinator --model "$example/model.py:build" --validation validation.npz \
  --min-clients 5 --rounds "${ROUNDS:-8}" --port "${PORT:-7400}"

sites="0 1 2 3 4"
run_federation --flower-app "$example/client_app.py:app" \
  --flower-python "${FLOWER_PYTHON:?Name a Python that has flwr and torch.}" \
  --node-config "partition-id={site}"
