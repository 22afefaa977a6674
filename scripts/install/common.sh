# shellcheck shell=bash disable=SC2034  # the scripts that source this use its variables
# Places and helpers that all the scripts share.

set -euo pipefail

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
build=$(realpath -m "${FINETUNE_BUILD:-$root/build}")
cache=$(realpath -ms "${FINETUNE_CACHE:-${XDG_CACHE_HOME:-${HOME:-.}/.cache}/finetune}")
venv=$cache/venv

say() { printf 'setup: %s\n' "$*" >&2; }

# Exits with the program's exit code for a machine failure.
fail() {
  say "$@"
  exit 4
}

have() { command -v "$1" >/dev/null; }

# locked FILE COMMAND...: runs the command once no other process holds FILE.
locked() {
  local file=$1
  shift
  if [[ $file == "$cache"/* ]]; then (umask 077 && mkdir -p "$cache") || true; fi  # tokenised rows are private
  { mkdir -p "${file%/*}" && touch "$file"; } ||
    fail "cannot write to ${file%/*}. Set FINETUNE_CACHE or FINETUNE_BUILD."
  {
    flock --nonblock 9 || { say "waiting for another set-up that holds $file" && flock 9; }
    "$@" 9>&-  # a daemon that the command starts must not inherit the lock
  } 9>>"$file"
}

# How many compilers fit the cores and the memory, within a container's limits. Each compiler is allowed 2 GiB, for
# LibTorch's headers.
job_count() {
  local cores kib limit quota period
  cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)
  if read -r quota period 2>/dev/null </sys/fs/cgroup/cpu.max && [[ $quota != max ]]; then
    cores=$((quota / period < cores ? (quota + period - 1) / period : cores))
  fi
  kib=$(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo)
  for limit in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    if read -r limit 2>/dev/null <"$limit" && [[ $limit != max ]]; then
      kib=$((limit / 1024 < kib ? limit / 1024 : kib))
    fi
  done
  local fit=$((kib >> 21 > 0 ? kib >> 21 : 1))
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((fit < cores ? fit : cores))}"
}
