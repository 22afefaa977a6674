"""llama.cpp, compiled for this processor, as the peer of decoding. The packaged builds leave out AVX2 and AVX-512."""

import ctypes
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import processor

PACKAGE = "llama-cpp-python==0.3.38"
AVX2_OPTIONS = "-DGGML_NATIVE=OFF -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_BMI2=ON -DGGML_FMA=ON -DGGML_F16C=ON"


def install(cache: Path) -> Path:
    """Returns a folder for sys.path. The first call for a processor compiles for several minutes."""
    folder = cache / PACKAGE / processor.describe()
    if not (folder / "llama_cpp").exists():
        print(f"compiling {PACKAGE} into {folder}", file=sys.stderr)
        options = f"-DLLAVA_BUILD=OFF {AVX2_OPTIONS if processor.is_forced_to_avx2() else ''}"
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-cache-dir", "--target", str(folder)]
        # With relative paths, ccache shares most objects between the builds for different instructions.
        command += ["--no-binary=llama-cpp-python", "--config-settings=build-dir=build", PACKAGE]
        variables = os.environ | {"CMAKE_ARGS": options, "CCACHE_BASEDIR": tempfile.gettempdir()}
        if subprocess.run(command, stdout=sys.stderr, env=variables).returncode != 0:
            raise RuntimeError(f"pip could not build {PACKAGE}, for the reason above.")
    return folder


def time_decoding(cache: Path, wide: Path, prompt: str, tokens: int) -> dict[str, float]:
    """Quantises the GGUF file `wide` to IQ4_NL. Runs in a process of its own, as llama.cpp conflicts with LibTorch."""
    sys.path.insert(0, str(install(cache)))
    import llama_cpp
    import numpy as np

    quantised = wide.with_name("iq4_nl.gguf")
    llama_cpp.llama_backend_init()
    if not quantised.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_IQ4_NL
        llama_cpp.llama_model_quantize(bytes(wide), bytes(quantised), ctypes.byref(settings))
    threads = processor.count_cores()
    model = llama_cpp.Llama(str(quantised), n_threads=threads, n_threads_batch=threads, use_mmap=False, verbose=False)
    pending = model.tokenize(prompt.encode())
    started = time.perf_counter()
    for _ in range(tokens):  # the package's own loop would add its samplers' time to llama.cpp's
        model.eval(pending)
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), [model.n_vocab()])
        pending = [int(logits.argmax())]
    return {"tokens_per_s": tokens / (time.perf_counter() - started), "tokens": tokens}
