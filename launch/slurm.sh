#!/usr/bin/env bash
# GPUs under Slurm, one process for each. The run directory must be on a shared file system.
#
#   launch/slurm.sh [--dry-run] --name=N --nodes=2 [--gpus=8] [--time=24:00:00] [--partition=P]
#     [--account=A] [--cpus=8] [--grace=120] [--secrets=HF_TOKEN,NAME] -- run --config=C --workdir=D
#
# The job gets SIGTERM --grace seconds before its time is up. Submit it again to resume.
set -euo pipefail
source "$(dirname "$0")/common.sh"
option=([name]="?" [nodes]="?" [gpus]=8 [cpus]=8 [time]=24:00:00 [partition]="" [account]="" [grace]=120 [secrets]="")
parse "$@"
find_secrets

# JAX finds the other processes from what srun sets, and picks each one's GPU by its local rank.
# Secrets travel in the job's environment. srun does not inherit the number of CPUs from sbatch.
run sbatch "--job-name=${option[name]}" "--nodes=${option[nodes]}" "--ntasks-per-node=${option[gpus]}" \
  "--gpus-per-node=${option[gpus]}" "--cpus-per-task=${option[cpus]}" "--time=${option[time]}" \
  ${option[partition]:+"--partition=${option[partition]}"} ${option[account]:+"--account=${option[account]}"} \
  --requeue --open-mode=append "--signal=TERM@${option[grace]}" ${option[secrets]:+--export=ALL} <<SCRIPT
#!/bin/bash
REEF_CLUSTER=auto exec srun --kill-on-bad-exit=1 $(quoted "--cpus-per-task=${option[cpus]}") reef-jax $(quoted "${arguments[@]}")
SCRIPT
[[ -z $dry_run ]] || echo "# with a script that runs: srun reef-jax $(quoted "${arguments[@]}")"
