#!/usr/bin/env bash
# Stands in for each command that set-up runs, by the name it is called with. The pretended machine is the folder $HOME.
set -eu
name=${0##*/}
echo "$name $*" >>"$HOME/calls"

case "$name $*" in
  "id -u") echo "${FAKE_USER:-0}" ;;
  "sudo -n "*) [[ -n ${FAKE_MAY_BE_ROOT:-} ]] && exec "${@:2}" ;;
  dpkg-query*) sed 's/.*/ installed:& /' "$HOME/installed" | tr -d '\n' ;;
  apt-cache*) if [[ -e $HOME/lists && " ${FAKE_OFFERED:-} " == *" $2 "* ]]; then echo "  Candidate: 1"; fi ;;
  apt-get*update) touch "$HOME/lists" ;;
  apt-get*) printf '%s\n' "$@" >>"$HOME/installed" ;;
  nvidia-smi*compute_cap*) printf '%b\n' "${FAKE_CARDS:-}" ;;
  nvidia-smi*) echo "$FAKE_DRIVER" ;;
  nvcc*) echo "Cuda compilation tools, release $FAKE_CUDA, V$FAKE_CUDA.1" ;;
  "python3 -m venv "*) venv=${*: -1} && mkdir -p "$venv/bin" "$venv/site/pip" && cp "$0" "$venv/bin/python" ;;
  "python -I "*) echo "${0%/bin/python}/site" ;;
  "python -m pip "*)
    [[ -z ${FAKE_PIP_FAILS:-} ]]
    echo "pip's own output"
    toolkit=${0%/bin/python}/site/nvidia/cu13
    if [[ $* == *nvcc* ]]; then
      mkdir -p "$toolkit"/{bin,lib} && cp "$0" "$toolkit/bin/nvcc" && touch "$toolkit/lib/libcudart.so.13"
    fi
    ;;
  cmake*)
    for option; do
      if [[ $option =~ ^-D(FINETUNE_.*)=(.*) ]]; then
        echo "${BASH_REMATCH[1]}:BOOL=${BASH_REMATCH[2]}" >>"$4/CMakeCache.txt"
        sed -i "\$!{/^${BASH_REMATCH[1]}:/d}" "$4/CMakeCache.txt" # its earlier value
      fi
    done
    ;;
  ninja*)
    if [[ -n ${FAKE_WARNING:-} ]] && grep -q WERROR:BOOL=ON CMakeCache.txt; then echo "[-Werror=new]" && exit 1; fi
    [[ -z ${FAKE_BUILD_FAILS:-} ]]
    mkdir -p bin && ln -sf "$0" bin/finetune && echo "ninja: no work to do."
    ;;
  finetune*) printf '%s\n' "$PWD" "$@" "$(cat)" && exit 7 ;;
  ctest*) [[ -z ${FAKE_CTEST_FAILS:-} ]] ;;
esac
