#!/usr/bin/env bash
# Every config with every seed, under one folder for one TensorBoard. Run it again to resume.
#
#   launch/sweep.sh [--dry-run] --out=FOLDER [--seeds=0,1,2] [--suffix=TEXT] -- CONFIG... [--config.KEY=VALUE...]
#     [-- launch/slurm.sh --name={run} --nodes=2]
#
# Runs are named CONFIG[SUFFIX]-seedN. They take turns on this machine, or each goes to the launcher
# at the end, with {run} replaced by its name.
set -euo pipefail
source "$(dirname "$0")/common.sh"
option=([out]="?" [seeds]=0 [suffix]="")
parse "$@"
[[ ${option[seeds]} =~ ^[0-9]+(,[0-9]+)*$ ]] || usage "--seeds must be numbers with commas between."

declare -A configs=()
names=() overrides=() launcher=()
set -- "${arguments[@]}"
while (($#)) && [[ $1 != -- ]]; do
  if [[ $1 == --* ]]; then
    overrides+=("$1")
  else
    name=$(basename -- "$1" .py) && name=${name//[^[:alnum:]_]/_}${option[suffix]}
    [[ -z ${configs[$name]:-} ]] || usage "$1 and ${configs[$name]} would share a run directory."
    configs[$name]=$1 names+=("$name")
  fi
  shift
done
((${#names[@]})) || usage "Give at least one config."
(($# < 2)) || launcher=("${@:2}")

for name in "${names[@]}"; do
  for seed in ${option[seeds]//,/ }; do
    job=${name//_/-}-seed$seed
    command=(run "--config=${configs[$name]}" "--workdir=${option[out]%/}/$name-seed$seed" "--config.seed=$seed" "${overrides[@]}")
    if ((${#launcher[@]})); then
      "${launcher[@]//\{run\}/${job,,}}" ${dry_run:+--dry-run} -- "${command[@]}"
    else
      run reef-jax "${command[@]}"
    fi
  done
done
echo "Curves: tensorboard --logdir $(quoted "${option[out]}")" >&2
