#!/usr/bin/env bash
source "$(dirname "$0")/../common.sh"

fedwarden init -d coordinator --model "$example/model.py:build" --validation mnist-sample \
  --rounds "${ROUNDS:-3}" --port "${PORT:-7400}"
fedwarden serve -d coordinator &

for shard in 0 1; do
  site=site-$shard
  fedwarden join -d "$site" "$(fedwarden invite -d coordinator "$site")"
  python "$example/train.py" "$site" "$shard" &
done

wait_for_jobs
fedwarden export -d coordinator model.safetensors
