"""The processor that CPU workloads run on, and the instructions that we and the peers may use."""

import os
import re
from pathlib import Path

AVX2_ALONE = {
    "ATEN_CPU_CAPABILITY": "avx2",  # our kernels, and PyTorch's own
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def read_cpuinfo(key: str) -> str:
    found = re.search(rf"^{key}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return found[1] if found else ""


def force_avx2() -> None:
    """Holds for every process that starts later."""
    os.environ.update(AVX2_ALONE)


def is_forced_to_avx2() -> bool:
    return AVX2_ALONE.items() <= os.environ.items()


def has(flag: str) -> bool:
    return flag in read_cpuinfo("flags").split() and not (flag.startswith("avx512") and is_forced_to_avx2())


def count_cores() -> int:
    return len(os.sched_getaffinity(0))


def describe() -> str:
    instructions = "AVX-512" if has("avx512bw") else "AVX2" if has("avx2") else "neither AVX-512 nor AVX2"
    model = f"{read_cpuinfo('model name')} (family {read_cpuinfo('cpu family')}, model {read_cpuinfo('model')})"
    return f"{model}, {count_cores()} cores, {instructions}"
