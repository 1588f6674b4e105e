#!/usr/bin/env bash
source "$(dirname "$0")/../common.sh"
python "$example/make_data.py"

fedwarden init -d coordinator --model mlp --validation validation.npz \
  --classes anaemia,diabetes,infection,sepsis \
  --rounds "${ROUNDS:-5}" --min-clients 3 --port "${PORT:-7400}"

sites="north south east"
run_federation --data "{site}.npz"
