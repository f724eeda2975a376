#!/usr/bin/env bash
# A TPU VM or pod slice, through a queued resource. After a preemption, run it again to resume.
#
#   launch/tpu.sh [--dry-run] --name=N --zone=Z --type=v5litepod-16 --wheel=dist/reef_jax-0.1.0-py3-none-any.whl
#     [--project=P] [--spot] [--runtime=R] [--files=FOLDER] [--secrets=HF_TOKEN,NAME]
#     -- run --config=C --workdir=gs://BUCKET/RUN
#
# FOLDER holds your own configs, rewards and tasks, and becomes the working directory on each host.
# The job is detached, and logs to ~/reef-jax.log there. Delete the slice yourself when it is done.
set -euo pipefail
source "$(dirname "$0")/common.sh"
option=([name]="?" [zone]="?" [type]="?" [wheel]="?" [project]="" [spot]=no [runtime]="" [files]="" [secrets]="")
parse "$@"
find_secrets

declare -A runtimes=([v4]=tpu-ubuntu2204-base [v5litepod]=v2-alpha-tpuv5-lite [v5p]=v2-alpha-tpuv5 [v6e]=v2-alpha-tpuv6e)
name=${option[name]} type=${option[type]/#v5e-/v5litepod-} wheel=${option[wheel]} files=${option[files]}
runtime=${option[runtime]:-${runtimes[${type%-*}]:-}}
[[ $runtime ]] || usage "No runtime is known for $type. Give --runtime, or use launch/gke.sh."
[[ $dry_run || -f $wheel ]] || usage "$wheel is not a file. Build it: pip wheel --no-deps -w dist ."
[[ -z $files || -d $files ]] || usage "--files=$files is not a folder."
place=("--zone=${option[zone]}" ${option[project]:+"--project=${option[project]}"})
queue=(gcloud compute tpus queued-resources) vm=(gcloud compute tpus tpu-vm)

state() { "${queue[@]}" describe "$name" "${place[@]}" "--format=value(state.state)"; }
on_workers() { run "${vm[@]}" ssh "$name" "${place[@]}" --worker=all "--command=$1"; }

now=""
[[ $dry_run ]] || now=$(state 2>/dev/null) || true
if [[ $now == SUSPEND* || $now == FAILED ]]; then # What a preemption leaves cannot be used again.
  run "${queue[@]}" delete "$name" "${place[@]}" --force --quiet
  now=""
fi
if [[ -z $now ]]; then
  spot=()
  [[ ${option[spot]} == no ]] || spot=(--spot)
  run "${queue[@]}" create "$name" "${place[@]}" "--node-id=$name" "--accelerator-type=$type" \
    "--runtime-version=$runtime" "${spot[@]}"
fi
until [[ $dry_run || $now == ACTIVE ]]; do
  now=$(state)
  echo "$name is $now." >&2
  [[ $now != SUSPEND* && $now != FAILED ]] || exit 1
  [[ $now == ACTIVE ]] || sleep "${REEF_POLL_SECONDS:-30}"
done

run "${vm[@]}" scp "$wheel" "$name:" "${place[@]}" --worker=all
[[ -z $files ]] || run "${vm[@]}" scp "$(realpath "$files")" "$name:" "${place[@]}" --worker=all --recurse
# The images' own Python is older than JAX needs. The lock refuses a slice that is still at work.
# A new VM's own updates hold apt's locks, and `update` cannot be told to wait for them.
on_workers "flock --nonblock reef-jax.lock true && timeout 600 sh -c 'until sudo apt-get update -q; do sleep 10; done' \
&& sudo apt-get -o DPkg::Lock::Timeout=600 install -qy bubblewrap \
&& python3 -m pip install -q --user uv && python3 -m uv venv -q --allow-existing --python 3.11 reef-venv \
&& python3 -m uv pip install -q --python reef-venv --reinstall-package reef_jax $(quoted "./$(basename "$wheel")[tpu]")"
take_secrets=""
if ((${#secrets[@]})); then # Each host deletes the file once the job's shell has read it.
  write_secrets 'export %s=%q\n'
  run "${vm[@]}" scp "$secrets_file" "$name:" "${place[@]}" --worker=all
  take_secrets=". ~/reef-jax.secrets && rm ~/reef-jax.secrets && "
fi
on_workers "${take_secrets}cd $(quoted "./${files:+$(basename "$(realpath "$files")")}") && { REEF_CLUSTER=auto setsid nohup \
flock --nonblock ~/reef-jax.lock ~/reef-venv/bin/reef-jax $(quoted "${arguments[@]}") >>~/reef-jax.log 2>&1 </dev/null & }"
