"""make_wheel.py BUILD FOLDER: writes the wheel of scripts/pack-wheel, and prints its path."""

import sys
import tempfile
from pathlib import Path

from bundle import deliver, make_wheel

MOST_MIB = 100  # the usual limit of a package index


def main(build: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        wheel = make_wheel(build, Path(scratch))
        mib = deliver(wheel, folder / wheel.name, MOST_MIB)
    print(f"pack: the wheel takes {mib:.1f} MiB", file=sys.stderr)
    print(folder / wheel.name)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
