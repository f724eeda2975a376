#!/usr/bin/env bash
# Several processes on this machine, joined over loopback. Each gets one GPU, or N CPU devices.
#
#   launch/local.sh [--dry-run] --processes=2 [--cpu-devices=N] [--port=8476] -- run --config=C --workdir=D
set -euo pipefail
source "$(dirname "$0")/common.sh"
option=([processes]="?" [cpu-devices]="" [port]=8476)
parse "$@"
[[ ${option[processes]} =~ ^[1-9][0-9]*$ ]] || usage "--processes must be a number above 0."
IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:-}"

children=() status=0
trap 'kill -TERM "${children[@]}" 2>/dev/null || true' TERM INT
for ((process = 0; process < option[processes]; process++)); do
  devices=("CUDA_VISIBLE_DEVICES=${gpus[process]:-$process}")
  [[ -z ${option[cpu-devices]} ]] || devices=(JAX_PLATFORMS=cpu "JAX_NUM_CPU_DEVICES=${option[cpu-devices]}")
  command=(env "REEF_CLUSTER=127.0.0.1:${option[port]}" "REEF_PROCESSES=${option[processes]}"
    "REEF_PROCESS=$process" "${devices[@]}" reef-jax "${arguments[@]}")
  if [[ $dry_run ]]; then
    run "${command[@]}"
  elif ((process == 0)); then
    "${command[@]}" &
    children+=($!)
  else
    "${command[@]}" >/dev/null & # Its results are process 0's again.
    children+=($!)
  fi
done
for child in "${children[@]}"; do
  while kill -0 "$child" 2>/dev/null; do wait "$child" || true; done # A signal cuts a wait short.
  wait "$child" || status=$((status ? status : $?))
done
exit "$status"
