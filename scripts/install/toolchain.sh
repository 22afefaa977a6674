# shellcheck shell=bash disable=SC2154  # common.sh sets the variables
# Chooses LibTorch and the CUDA compiler.

CUDA_MAJOR=13     # the pinned LibTorch's CUDA version
OLDEST_DRIVER=580 # the oldest driver that runs that CUDA version
OLDEST_CUDA12_DRIVER=525

# Prints the folder on CMAKE_PREFIX_PATH that holds a LibTorch, if any.
given_libtorch() {
  local folders folder
  IFS=':;' read -r -a folders <<<"${CMAKE_PREFIX_PATH:-}"
  for folder in "${folders[@]}"; do
    folder=${folder%%/share/cmake*} # as torch.utils.cmake_prefix_path gives it
    if [[ -f $folder/lib/libtorch_cpu.so ]]; then
      realpath "$folder"
      return
    fi
  done
}

# Prints the driver's version, if the machine has a GPU.
gpu_driver() {
  { timeout 30 nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null || true; } |
    sed -n '1{/^[0-9]/p}'
}

# Prints the architectures to build for, such as "75;90", or nothing for all. The tests, a cluster's shared build and a
# package need all architectures. Otherwise the cards present are added to those of the last build, so that machines can
# share the build. With no card, three architectures and their PTX cover every card.
cuda_architectures() {
  local given=${FINETUNE_CUDA_ARCHITECTURES:-} before=()
  if [[ -n $given ]]; then
    [[ $given == all ]] || echo "${given//[, ]/;}"
    return
  fi
  if $with_tests || command -v sbatch >/dev/null; then return; fi
  if [[ -f $1 && $(<"$1") == *CUDA_COMPILER* ]]; then
    [[ $(<"$1") =~ CUDA_ARCHITECTURES=([0-9\;]+) ]] || return 0
    IFS=';' read -r -a before <<<"${BASH_REMATCH[1]}"
  fi
  {
    printf '%s\n' "${before[@]}"
    timeout 30 nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true
  } | tr -d . | awk '/^[0-9]+$/ && $1 >= 75 && $1 < 1000 && !seen[$1]++ { list = list (list ? ";" : "") $1 } END { print list ? list : "75;80;90" }'
}

# find_nvcc LEAST [MOST]: sets `nvcc` to the first compiler of such a major version, and `old_nvcc` to another one.
find_nvcc() {
  local candidate
  nvcc='' old_nvcc=''
  for candidate in "${CUDACXX:-}" "$(command -v nvcc)" "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc"; do
    [[ -x $candidate && $("$candidate" --version) =~ release\ ([0-9]+) ]] || continue
    if ((BASH_REMATCH[1] >= $1 && BASH_REMATCH[1] <= ${2:-99})); then
      nvcc=$(realpath "$candidate") # nvcc looks for headers beside its own path, so resolve links
      return
    fi
    old_nvcc=$candidate
  done
}

# NVIDIA's wheels unpack into one folder, which lacks only the links that a toolkit has.
link_toolkit() {
  local library
  [[ -e $1/lib64 ]] || ln -s lib "$1/lib64"
  for library in "$1"/lib/lib*.so.[0-9]*; do
    [[ -e ${library%%.so.*}.so ]] || ln -s "${library##*/}" "${library%%.so.*}.so"
  done
}

use_nvcc_wheels() {
  local toolkit
  wheels_are_current nvcc || say "$1, so CUDA $CUDA_MAJOR's compiler will come from NVIDIA's wheels"
  install_wheels nvcc
  toolkit=$(site_packages)/nvidia/cu$CUDA_MAJOR
  locked "$cache/toolkit.lock" link_toolkit "$toolkit"
  nvcc=$toolkit/bin/nvcc
}

# For a driver too old for the pinned LibTorch. NVIDIA's wheels have no CUDA 12 compiler, so one must be installed.
use_cuda12() {
  local problem="the NVIDIA driver is version $1, and CUDA $CUDA_MAJOR needs $OLDEST_DRIVER or later"
  find_nvcc 12 12
  if ((${1%%.*} < OLDEST_CUDA12_DRIVER)); then
    say "$problem. Update the driver to train on the GPU."
  elif [[ -z $nvcc ]]; then
    say "$problem. To train on the GPU, update it; or put CUDA 12's nvcc on PATH; or build with configs/environment.yml."
  else
    [[ -e $cache/cuda12/$CUDA12_TORCH ]] || { say "$problem, so the build is for CUDA 12" && install_cuda12_torch; }
    libtorch=$cache/cuda12/torch
  fi
  [[ -n $libtorch ]]
}

# Sets `libtorch`, and `nvcc`, which is empty for a CPU build.
# shellcheck disable=SC2034  # build.sh reads them
choose_toolchain() {
  local driver
  driver=$(gpu_driver)
  libtorch=$(given_libtorch)
  if [[ -z $libtorch && -n $driver ]] && ((${driver%%.*} < OLDEST_DRIVER)) && use_cuda12 "$driver"; then
    return
  elif [[ -z $libtorch ]]; then
    install_wheels torch
    libtorch=$(site_packages)/torch
    find_nvcc "$CUDA_MAJOR"
  elif [[ -f $libtorch/lib/libtorch_cuda.so ]]; then
    find_nvcc 0 # whoever brings a LibTorch knows which CUDA it needs
  else
    nvcc=''
    say "the build is for the CPU only: $libtorch, on CMAKE_PREFIX_PATH, has no CUDA"
    return
  fi

  if [[ -n $nvcc ]]; then
    return
  elif [[ -n $old_nvcc ]]; then
    use_nvcc_wheels "$old_nvcc is too old for LibTorch"
  elif [[ -n $driver ]]; then
    use_nvcc_wheels "this machine has a GPU and no CUDA toolkit"
  elif [[ -x $(site_packages)/nvidia/cu$CUDA_MAJOR/bin/nvcc ]]; then
    use_nvcc_wheels "a machine with a GPU shares this cache" # and perhaps the build, which must keep its CUDA
  else
    say "the build is for the CPU only: there is no CUDA toolkit and no working NVIDIA driver"
  fi
}

# For a package, which must run on a GPU even if this machine has none.
choose_cuda_toolchain() {
  [[ -z $(given_libtorch) || -f $(given_libtorch)/lib/libtorch_cuda.so ]] ||
    fail "the LibTorch on CMAKE_PREFIX_PATH has no CUDA, which the package needs. Unset CMAKE_PREFIX_PATH."
  choose_toolchain
  [[ -n $nvcc ]] || use_nvcc_wheels "the package is for a GPU all the same"
}
