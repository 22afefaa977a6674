# shellcheck shell=bash disable=SC2154  # common.sh sets the variables
# The distribution's packages. In "a|b", a is installed where the distribution has it, and b elsewhere.

# These packages are named like their commands, and any copy on PATH is accepted.
RUN_COMMANDS=(g++ cmake ninja ccache pkg-config)
RUN_PACKAGES=(ca-certificates libcli11-dev libexif-dev libfmt-dev libjpeg-dev libmicrohttpd-dev libonig-dev libpng-dev
  libsentencepiece-dev libssl-dev libutf8proc-dev libwebp-dev libyaml-cpp-dev nlohmann-json3-dev zlib1g-dev)
TEST_COMMANDS=(shellcheck openssl)
TEST_PACKAGES=(iproute2 "libcatch2-dev|catch2" "clang-format-14|clang-format" "clang-tidy-22|clang-tidy")
LLAMA_CPP="llama.cpp=9222=cpu*"

installed() { [[ $installed_packages == *" installed:$1 "* ]]; }

offered() { [[ $(LC_ALL=C apt-cache policy "$1" 2>/dev/null) =~ Candidate:\ [0-9] ]]; }

can_be_root() { [[ $(id -u) == 0 ]] || { have sudo && sudo -n true 2>/dev/null; }; }

apt_get() {
  local command=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 -o Dpkg::Use-Pty=0 "$@")
  [[ $(id -u) == 0 ]] || command=(sudo -n "${command[@]}")
  "${command[@]}"
}

# Fills `missing` with the packages to install, and `undecided` with those first choices that apt does not know.
find_missing_packages() {
  local commands=("${RUN_COMMANDS[@]}") packages=("${RUN_PACKAGES[@]}") name
  if $with_tests; then commands+=("${TEST_COMMANDS[@]}") packages+=("${TEST_PACKAGES[@]}"); fi
  # shellcheck disable=SC2016  # the fields are dpkg's
  installed_packages=$(dpkg-query --show --showformat=' ${db:Status-Status}:${Package} ' 2>/dev/null || true)
  missing=() undecided=()
  for name in "${commands[@]}"; do have "$name" || missing+=("${name/#ninja/ninja-build}"); done
  # Its flavours conflict with one another, and any will do.
  [[ $installed_packages == *" installed:libcurl4-"@(openssl|gnutls|nss)"-dev "* ]] || missing+=(libcurl4-openssl-dev)
  venv_is_usable || find_python >/dev/null || missing+=(python3-venv)
  for name in "${packages[@]}"; do
    if installed "${name%|*}"; then continue; fi
    if [[ $name == *"|"* ]] && ! offered "${name%|*}"; then
      undecided+=("${name%|*}")
      name=${name#*|}
    fi
    installed "${name%|*}" || missing+=("${name%|*}")
  done
}

# A new machine has no package lists, so a package counts as unknown to apt only after one `apt-get update`.
packages_are_settled() {
  find_missing_packages
  ((${#missing[@]} == 0)) && { ((${#undecided[@]} == 0)) || [[ -e $cache/apt-updated ]] || ! can_be_root; }
}

install_missing_packages() {
  if packages_are_settled; then return; fi
  can_be_root || fail "packages are missing, and installing them needs root. Run this, then start again:
  sudo apt-get update && sudo apt-get install ${missing[*]}"
  if apt_get update; then touch "$cache/apt-updated"; else say "apt-get update failed; trying the lists at hand"; fi
  find_missing_packages
  if ((${#missing[@]} == 0)); then return; fi
  say "installing with apt: ${missing[*]}"
  apt_get install -y --no-install-recommends "${missing[@]}" ||
    fail "apt could not install ${missing[*]}. Check the network and, on Ubuntu, that 'universe' is enabled."
}

install_packages() {
  if have dpkg-query; then
    packages_are_settled || locked "$cache/setup.lock" install_missing_packages
  elif [[ ! -x $build/bin/finetune ]]; then
    say "this system has no apt, so install its equivalents of these yourself:" \
      "${RUN_COMMANDS[*]} python3-venv libcurl4-openssl-dev ${RUN_PACKAGES[*]}"
  fi
}

create_llama_cpp() {
  if [[ -x $cache/llama.cpp/bin/llama-completion ]]; then return; fi
  say "installing with micromamba into $cache/llama.cpp: $LLAMA_CPP"
  micromamba create --quiet --yes --prefix "$cache/llama.cpp" --channel conda-forge "$LLAMA_CPP" ||
    say "llama.cpp could not be installed, so the tests that need it will skip"
}

# The distributions lack llama.cpp, so it comes from conda-forge if micromamba is there. A copy on PATH is accepted too.
install_llama_cpp() {
  if have micromamba && ! have llama-completion; then locked "$cache/setup.lock" create_llama_cpp; fi
}
