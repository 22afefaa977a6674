"""What pip calls to install from a checkout or a git URL. It gets the same wheel as from scripts/pack-wheel."""

import os
import subprocess
import sys
from pathlib import Path

# How pip isolates this build. Set-up runs a pip of its own, which these would mislead.
PIPS_OWN = ("PYTHONPATH", "PEP517_", "_PYPROJECT_HOOKS_")


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: object = None) -> str:
    variables = {name: value for name, value in os.environ.items() if not name.startswith(PIPS_OWN)}
    command = [str(Path(__file__).resolve().parents[1] / "pack-wheel"), "--output", wheel_directory]
    result = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        sys.exit(result.returncode)
    return Path(result.stdout.strip()).name
