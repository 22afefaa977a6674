"""Greedy decoding on a CPU: ours from NF4 with an adapter on every projection, and llama.cpp's from IQ4_NL without."""

import re
import subprocess
from pathlib import Path
from typing import Any

import own_process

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

    def time_llama_cpp(self, cache: Path) -> dict[str, Any]:
        wide = self.folder / "float16.gguf"
        if not wide.exists():
            self.run("export", "--model_path", self.folder / "run", "--format=gguf", "--no_adapter", "--output", wide)
        return own_process.call("llama_cpp_peer:time_decoding", cache, wide, PROMPT, TOKENS)
