# shellcheck shell=bash disable=SC2154  # common.sh sets the variables
# The wheels, all in one virtual environment in the cache, at the versions in pins.txt.

PINS=$root/scripts/install/pins.txt
CUDA12_TORCH=torch==2.10.0 # the last on PyPI for CUDA 12. It pins its own CUDA libraries

declare -A WHEELS=(
  [torch]="torch"
  [arrow]="pyarrow"
  [nvcc]="nvidia-cuda-nvcc nvidia-cuda-crt nvidia-nvvm nvidia-cuda-cccl nvidia-cuda-runtime nvidia-cublas
    nvidia-cusparse nvidia-cusolver"
  [pack]="scikit-build-core auditwheel patchelf"
  [tests]="torch pyarrow transformers peft bitsandbytes tokenizers sentencepiece safetensors huggingface-hub jinja2
    liger-kernel gguf tensorboard numpy pillow pyyaml pytest pytest-xdist ruff mypy
    jsonschema;python_version>='3.11' sacrebleu;python_version>='3.11' rouge-score;python_version>='3.11'
    trl;python_version>='3.11' scikit-learn;python_version>='3.11' openai;python_version>='3.11'
    compressed-tensors;python_version>='3.11' auto-round;python_version>='3.11'"
)

# Prints a Python that can make the environment. The system's Python may lack venv, or be too old.
find_python() {
  local python
  for python in python3 /usr/bin/python3; do
    if "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  return 1
}

site_packages() { "$venv/bin/python" -I -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }

venv_is_usable() { [[ -x $venv/bin/python && -d $(site_packages)/pip ]]; }

make_venv() {
  local python
  python=$(find_python) || fail "install Python 3.10 or later, with its venv module: it downloads LibTorch."
  say "making a Python environment in $venv"
  if [[ -L $venv/bin/python && ! -e $venv/bin/python ]]; then rm "$venv"/bin/python*; fi # its Python is gone
  "$python" -m venv "$venv" || fail "could not make $venv. Check the disk space, or set FINETUNE_CACHE."
}

# The stamp is kept among the wheels, so that deleting the wheels also deletes the stamp.
stamp_of() { echo "$(site_packages)/.finetune-$1"; }

wanted_stamp() { sha256sum <<<"${WHEELS[$1]} $(<"$PINS")"; }

wheels_are_current() {
  local stamp
  [[ -x $venv/bin/python ]] && stamp=$(stamp_of "$1") && [[ -f $stamp && $(<"$stamp") == "$(wanted_stamp "$1")" ]]
}

pip_install() {
  local group=$1 names
  if wheels_are_current "$group"; then return; fi
  venv_is_usable || make_venv
  read -r -d '' -a names <<<"${WHEELS[$group]}" || true
  say "installing with pip into $venv: ${names[*]}"
  env -u PYTHONPATH PIP_USER=0 "$venv/bin/python" -m pip install --disable-pip-version-check --no-input \
    --only-binary :all: --no-binary rouge-score --constraint "$PINS" "${names[@]}" |
    sed -u '/^Requirement already satisfied/d' ||
    fail "pip could not install ${names[*]}. Check the network and the disk space, or set FINETUNE_CACHE."
  wanted_stamp "$group" >"$(stamp_of "$group")"
}

# install_wheels GROUP
install_wheels() { wheels_are_current "$1" || locked "$cache/setup.lock" pip_install "$1"; }

# Installs into a separate folder, so that machines with a newer driver can share the cache.
pip_install_cuda12_torch() {
  if [[ -e $cache/cuda12/$CUDA12_TORCH ]]; then return; fi
  say "installing with pip into $cache/cuda12: $CUDA12_TORCH"
  rm -rf "$cache/cuda12"
  env -u PYTHONPATH PIP_USER=0 "$venv/bin/python" -m pip install --disable-pip-version-check --no-input \
    --only-binary :all: --target "$cache/cuda12" "$CUDA12_TORCH" ||
    fail "pip could not install $CUDA12_TORCH. Check the network and the disk space, or set FINETUNE_CACHE."
  mkdir -p "$cache/cuda12" && touch "$cache/cuda12/$CUDA12_TORCH"
}

install_cuda12_torch() { locked "$cache/setup.lock" pip_install_cuda12_torch; }

# The tests' tracking server. It has an environment of its own, since it limits the versions of pyarrow and NumPy.
pip_install_mlflow() {
  local pins=$root/scripts/install/mlflow.txt
  if cmp -s "$pins" "$cache/mlflow/pins.txt" && [[ -x $cache/mlflow/bin/python ]]; then return; fi
  say "installing with pip into $cache/mlflow: mlflow"
  if "$(find_python)" -m venv --clear "$cache/mlflow" &&
    env -u PYTHONPATH PIP_USER=0 "$cache/mlflow/bin/python" -m pip install --quiet --disable-pip-version-check --no-input \
      --only-binary :all: --no-compile --constraint "$pins" mlflow; then
    cp "$pins" "$cache/mlflow/pins.txt"
  else
    say "MLflow could not be installed, so the tests that need it will skip"
  fi
}

install_mlflow() { locked "$cache/setup.lock" pip_install_mlflow; }
