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

# Fills `secrets` with the names in --secrets. Each must be an exported variable of this shell.
# Their values are never part of a command line, and `set -x` does not show them.
secrets=() secrets_file=""
find_secrets() {
  local - name
  set +x
  IFS=, read -ra secrets <<<"${option[secrets]}"
  for name in "${secrets[@]}"; do
    # The word is not repeated, since it may be a secret that was given in place of its name.
    [[ $name =~ ^[A-Za-z_][A-Za-z0-9_]*$ && $(printenv "$name") ]] ||
      usage "--secrets takes the names of exported variables, such as HF_TOKEN. One is not set."
  done
}

# Writes a line for each secret to `secrets_file`, which only this user can read, and which is
# deleted on exit. The format gets its name and its value. A dry run writes nothing.
write_secrets() {
  local - name folder
  set +x
  folder=$(mktemp -d)
  secrets_file=$folder/reef-jax.secrets
  # shellcheck disable=SC2064
  trap "rm -r $(quoted "$folder")" EXIT
  [[ -z $dry_run ]] || return 0
  for name in "${secrets[@]}"; do
    # shellcheck disable=SC2059
    (umask 077 && printf "$1" "$name" "$(printenv "$name")" >>"$secrets_file")
  done
}
