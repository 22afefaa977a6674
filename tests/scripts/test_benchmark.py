"""The benchmark of a CPU, rehearsed on a tiny model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import processor
import pytest

BENCHMARK = Path(processor.__file__).with_name("benchmark.py")


@pytest.mark.skipif(not processor.has("avx2"), reason="the processor has no AVX2")
def test_a_line_has_the_processor_the_limit_and_our_share(programs, environment, tmp_path):
    command = [sys.executable, BENCHMARK, "cpu-dense", "--tiny", "--peer", "--avx2"]
    command += ["--program", programs / "finetune", "--folder", tmp_path]
    line = json.loads(subprocess.check_output(command, env=os.environ | environment))
    assert line["processor"].startswith(processor.read_cpuinfo("model name")) and line["processor"].endswith(", AVX2")
    share = line["tokens_per_s"] / line["matmul_limit"]["tokens_per_s"]
    assert line["share_of_limit"] == pytest.approx(share, abs=1e-3) and share > 0
    assert line["first_loss"] == pytest.approx(line["peft"]["first_loss"], rel=0.01)  # PEFT's base is not quantised
