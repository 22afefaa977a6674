"""Which tests `scripts/test --quick` runs."""

TESTS_PER_FILE = 2
SLOW_FILES = {  # their first tests download a model, start an outside server, time a peer, or pack the program
    "tests/model/test_real_precision.py",
    "tests/scripts/test_benchmark.py",
    "tests/scripts/test_wheel.py",
    "tests/simulated_gpu/test_gpu_pack.py",
    "tests/track/test_mlflow.py",
}


def choose(ids):
    """The first case of each file's first tests."""
    files = {}
    for case in ids:
        file, _, test = case.partition("[")[0].partition("::")
        if file not in SLOW_FILES:
            files.setdefault(file, {}).setdefault(test, case)
    return {case for tests in files.values() for case in list(tests.values())[:TESTS_PER_FILE]}
