"""Reads #include lines, and checks that they run one way."""

import re
from pathlib import Path

INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)[>"]', re.MULTILINE)
LIBTORCH = ("ATen/", "c10/", "torch/")

# A folder may include the folders listed before it. Kernels include nothing of the project's but other kernels.
ORDER = ["base", "config", "hub", "text", "picture", "data", "grammar", "score", "report", "track", "telemetry"]
ORDER += ["kernels", "arch", "gguf", "starter", "simd", "ops", "dist", "weights", "vision", "adapter", "model"]
ORDER += ["engine", "run", "generate", "objective", "train", "evaluate", "export", "serve", "sweep", "apps"]


def includes_of(text: str) -> list[tuple[int, str]]:
    """The line number and the name of each include."""
    return [(text.count("\n", 0, found.start()) + 1, found[1]) for found in INCLUDE.finditer(text)]


def locate(name: str, source: Path, search: list[Path]) -> Path | None:
    candidates = (folder / name for folder in [source.parent, *search])
    return next((path.resolve() for path in candidates if path.is_file()), None)


def reachable(source: Path, search: list[Path]) -> list[Path]:
    """The source and all that it includes from the `search` folders, however indirectly."""
    found = [source]
    for path in found:
        for _, name in includes_of(path.read_text(errors="replace")):
            header = locate(name, path, search)
            if header and header not in found:
                found.append(header)
    return found


def layer_of(path: Path, root: Path) -> str:
    parts = path.relative_to(root).parts
    return parts[1] if parts[0] == "lib" else parts[0]


def allowed(layer: str, used: str) -> bool:
    if used not in ORDER:
        return False
    return used == layer if layer == "kernels" else ORDER.index(used) <= ORDER.index(layer)


def violations(source: Path, root: Path) -> list[str]:
    shown = source.relative_to(root)
    if shown.parts[0] not in ("apps", "kernels", "lib"):
        return []
    layer = layer_of(source, root)
    if layer not in ORDER:
        return [f"{shown}: give {layer} a place in ORDER, in {Path(__file__).name}"]
    problems = []
    for line, name in includes_of(source.read_text(errors="replace")):
        header = locate(name, source, [root / "lib", root, root / "apps", root / "kernels", root / "tests"])
        if name.startswith(LIBTORCH) and ORDER.index(layer) < ORDER.index("simd"):
            problems.append(f"{shown}:{line}: {layer} may not include LibTorch ({name})")
        elif header and header.is_relative_to(root) and not allowed(layer, layer_of(header, root)):
            problems.append(f"{shown}:{line}: {layer} may not include {layer_of(header, root)} ({name})")
    return problems
