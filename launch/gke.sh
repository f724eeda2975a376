#!/usr/bin/env bash
# A TPU slice on GKE, through XPK and without Pathways. Build the image from launch/Dockerfile.
#
#   launch/gke.sh [--dry-run] --name=N --cluster=C --zone=Z --type=v5litepod-16 --image=I
#     [--project=P] [--restarts=20] [--grace=120] [--secrets=HF_TOKEN,NAME] -- run --config=C --workdir=gs://BUCKET/RUN
set -euo pipefail
source "$(dirname "$0")/common.sh"
option=([name]="?" [cluster]="?" [zone]="?" [type]="?" [image]="?" [project]="" [restarts]=20 [grace]=120 [secrets]="")
parse "$@"
[[ ${option[name]} =~ ^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$ ]] ||
  usage "XPK needs a --name of up to 40 lower-case letters, digits and hyphens."
find_secrets
for secret in "${secrets[@]}"; do # XPK pastes each value between double quotes, into YAML.
  if (set +x && [[ $(printenv "$secret") == *[\"\\$'\n']* ]]); then
    usage "XPK cannot pass $secret, which holds a quote, a backslash or a line break."
  fi
done
((${#secrets[@]} == 0)) || write_secrets '%s=%s\n'

# XPK runs the command in a subshell and signals only that, so `exec` is what lets SIGTERM through.
# When a host is lost the others exit with 1, which XPK would otherwise take for the end of the job.
run xpk workload create "--workload=${option[name]}" "--cluster=${option[cluster]}" \
  "--zone=${option[zone]}" ${option[project]:+"--project=${option[project]}"} \
  "--tpu-type=${option[type]/#v5e-/v5litepod-}" --num-slices=1 "--docker-image=${option[image]}" \
  "--max-restarts=${option[restarts]}" --restart-on-exit-codes=1 \
  "--termination-grace-period-seconds=${option[grace]}" ${secrets_file:+"--env-file=$secrets_file"} \
  "--command=REEF_CLUSTER=auto exec reef-jax $(quoted "${arguments[@]}")"
