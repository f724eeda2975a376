#!/usr/bin/env bash
# Runs one config for several seeds on this machine, one after another. Run it again to resume.
#
#   launch/seeds.sh CONFIG FOLDER SEED... [--config.KEY=VALUE ...]
#
# `tensorboard --logdir FOLDER` then shows all of them together.
set -euo pipefail

seeds=() overrides=()
for argument in "${@:3}"; do
  if [[ $argument == --* ]]; then overrides+=("$argument"); else seeds+=("$argument"); fi
done
if ((${#seeds[@]} == 0)); then
  echo "usage: $0 CONFIG FOLDER SEED... [--config.KEY=VALUE ...]" >&2
  exit 2
fi

for seed in "${seeds[@]}"; do
  workdir="$2/$(basename -- "$1" .py)-seed$seed"
  echo "== $workdir"
  reef-jax run --config="$1" --workdir="$workdir" --config.seed="$seed" ${overrides[@]+"${overrides[@]}"}
done
