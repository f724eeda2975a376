# shellcheck shell=bash disable=SC2034
# What the launchers share. Each takes its own options, then `--`, then reef-jax's arguments.

dry_run=""
declare -A option=()
arguments=()

usage() {
  echo "$1" >&2
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2
  exit 2
}

# Fills `option`, whose keys and defaults the launcher has set, and `arguments`.
# A default of "?" means that it must be given.
parse() {
  local name
  while (($#)) && [[ $1 != -- ]]; do
    name=${1#--} name=${name%%=*}
    if [[ $1 == --dry-run ]]; then
      dry_run=yes
    elif [[ $1 != --?* || -z $name || -z ${option[$name]+known} ]]; then
      usage "Unknown option $1."
    elif [[ $1 == *=* ]]; then
      option[$name]=${1#*=}
    elif [[ ${option[$name]} == no ]]; then
      option[$name]=yes
    else
      usage "Write $1=VALUE."
    fi
    shift
  done
  (($# > 1)) || usage "Give reef-jax's arguments after --."
  arguments=("${@:2}")
  for name in "${!option[@]}"; do
    [[ ${option[$name]} != "?" ]] || usage "--$name is missing."
  done
}

# As one line for bash, whatever the words hold.
quoted() {
  local line
  printf -v line '%q ' "$@"
  printf '%s' "${line% }"
}

run() {
  if [[ $dry_run ]]; then quoted "$@" && echo; else "$@"; fi
}
