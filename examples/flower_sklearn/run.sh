#!/usr/bin/env bash
source "$(dirname "$0")/../common.sh"

fedwarden init -d coordinator --model "$example/model.py:build" \
  --min-clients 2 --rounds "${ROUNDS:-2}" --port "${PORT:-7400}"

sites="0 1"
run_federation --flower-app "$example/client_app.py:app" \
  --flower-python "${FLOWER_PYTHON:?Name a Python that has flwr and scikit-learn.}" \
  --node-config "partition-id={site} num-partitions=2"
