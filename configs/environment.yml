# Builds finetune without root, for NVIDIA drivers from 525 on. From the checkout:
#   micromamba create -f configs/environment.yml && micromamba activate finetune    # or conda env create
#   cmake -S . -B build-conda -G Ninja -DFINETUNE_TESTS=OFF -DCMAKE_INSTALL_PREFIX="$CONDA_PREFIX" \
#     -DCMAKE_PREFIX_PATH="$CONDA_PREFIX/lib/python3.12/site-packages/torch"
#   cmake --build build-conda && cmake --install build-conda --component program
name: finetune
channels: [conda-forge]
dependencies:
  - gxx_linux-64=13
  - cmake
  - ninja
  - pkg-config
  - cuda-version=12.9
  - cuda-nvcc
  - cuda-cudart-dev
  - libcublas-dev
  - libcusolver-dev
  - libcusparse-dev
  - cli11
  - fmt
  - libcurl
  - libexif
  - libjpeg-turbo
  - libmicrohttpd
  - libpng
  - libsentencepiece
  - libutf8proc
  - libwebp-base
  - nlohmann_json
  - oniguruma
  - openssl
  - yaml-cpp
  - zlib
  - python=3.12
  - pip
  # These wheels deliver LibTorch for CUDA 12.8, and Arrow. The program runs no Python.
  - pip: [torch==2.10.0, pyarrow==25.0.1]
