"""The `finetune` command of the wheel. It checks torch and pyarrow, and then replaces itself with the program."""

import json
import os
import signal
import sys
from pathlib import Path

from finetune.libraries import UnmetNeedError, find_folders

PACKAGE = Path(__file__).parent
MACHINE_FAILED = 4


def original_environment() -> dict[bytes, bytes]:
    """Unlike os.environ, this lacks the LC_CTYPE that Python sets for itself under the C locale."""
    entries = (entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
    return {name: value for name, _, value in entries if name}


def main() -> None:
    try:
        folders = b":".join(map(bytes, find_folders(json.loads((PACKAGE / "needs.json").read_text()))))
    except UnmetNeedError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(MACHINE_FAILED)

    # The folders go first, so that they win over the machine's own CUDA. The program keeps them for its ranks, and
    # takes them out for any other program that it starts: see lib/base/process.cpp.
    variables = original_environment()
    variables[b"LD_LIBRARY_PATH"] = b":".join(filter(None, [folders, variables.get(b"LD_LIBRARY_PATH")]))
    variables[b"FINETUNE_LIBRARY_PATH"] = folders
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    program = str(PACKAGE / "bin/finetune")
    os.execve(program, [program, *sys.argv[1:]], variables)


if __name__ == "__main__":
    main()
