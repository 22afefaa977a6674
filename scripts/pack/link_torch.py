"""link_torch.py BUILD: lets the packed programs load LibTorch and CUDA's libraries from this Python's torch wheel.

It puts links to them on the programs' own search path, so that tests and sanitizers need not go through the launcher.
"""

import json
import sys
from pathlib import Path

from finetune.libraries import Needs, UnmetNeedError, find_folders


def main(build: Path) -> None:
    needs: Needs = json.loads((build / "finetune/needs.json").read_text())
    needs["libraries"] = [name for name in needs["libraries"] if not name.startswith("pyarrow/")]  # the archive has it
    try:
        sources = find_folders(needs)
    except UnmetNeedError as error:
        sys.exit(f"{error}\nOr set PYTHON to an interpreter that has it.")
    folder = build / "finetune/lib/finetune"
    for link in filter(Path.is_symlink, list(folder.iterdir())):  # links made on another machine
        link.unlink()
    for library in (library for source in sources for library in source.glob("*.so*")):
        if not (folder / library.name).exists():
            (folder / library.name).symlink_to(library)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
