"""Greedy decoding on a CPU: ours from NF4 with an adapter on every projection, and llama.cpp's from IQ4_NL without."""

import ctypes
import os
import re
import subprocess
import sys
import time
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

QUICKSTART = Path(__file__).parents[2] / "configs" / "quickstart.yaml"
TOKENS = 128
PROMPT = "Count from 1 to 500: 1, 2, 3, 4, 5, 6, 7,"  # the model does not stop early on this prompt


class Generation:
    def __init__(self, program: Path, model: Path, folder: Path) -> None:
        self.program, self.folder = program, folder
        trainer = "{max_updates: 1, learning_rate: 0, sample_answers: 0, skip_all_evaluation: true, use_gpu: false}"
        settings = [f"base_model={model}", f"trainer={trainer}", "prompt.template='{request}'"]
        self.run("--config", QUICKSTART, "--run_directory", folder / "run", *(f"--set={each}" for each in settings))

    def run(self, *arguments: Any) -> str:
        result = subprocess.run([self.program, *map(str, arguments)], capture_output=True, text=True)
        if result.returncode != 0:
            raise RuntimeError(result.stderr)
        return result.stderr

    def time_ours(self, prompts: int) -> dict[str, Any]:
        """The time includes the prefill."""
        limit = f"--set=generation.max_new_tokens={TOKENS}"
        log = self.run("predict", "--model_path", self.folder / "run", limit, *[f"--prompt={PROMPT}"] * prompts)
        tokens, rate = re.findall(r"generated (\d+) tokens at (\S+) tokens/s", log)[0]
        return {"tokens_per_s": float(rate), "tokens": int(tokens)}

    def time_llama_cpp(self) -> dict[str, Any]:
        """Runs in a separate process, since llama.cpp and LibTorch conflict within one process."""
        if not find_spec("llama_cpp"):
            fix = "pip install --no-binary llama-cpp-python llama-cpp-python"
            raise RuntimeError(f"the peer is llama.cpp, built for this processor: {fix}")
        wide = self.folder / "float16.gguf"
        if not wide.exists():
            self.run("export", "--model_path", self.folder / "run", "--format=gguf", "--no_adapter", "--output", wide)
        result = subprocess.run([sys.executable, __file__, wide], capture_output=True, text=True)
        if result.returncode != 0:
            raise RuntimeError(result.stderr)
        return {"tokens_per_s": float(result.stdout), "tokens": TOKENS}


def llama_cpp_rate(wide: Path) -> float:
    import llama_cpp

    quantised = wide.with_name("iq4_nl.gguf")
    llama_cpp.llama_backend_init()
    if not quantised.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_IQ4_NL
        llama_cpp.llama_model_quantize(bytes(wide), bytes(quantised), ctypes.byref(settings))
    threads = len(os.sched_getaffinity(0))
    model = llama_cpp.Llama(str(quantised), n_threads=threads, n_threads_batch=threads, verbose=False)
    started = time.perf_counter()
    for _ in islice(model.generate(model.tokenize(PROMPT.encode()), temp=0), TOKENS):
        pass
    return TOKENS / (time.perf_counter() - started)


if __name__ == "__main__":
    print(llama_cpp_rate(Path(sys.argv[1])))
