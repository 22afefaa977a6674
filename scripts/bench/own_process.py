"""Gives a peer a process of its own. Only a process's end frees all its GPU memory, and undoes Liger's patches."""

import os
import pkgutil
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any


def call(function: str, *arguments: Any) -> dict[str, Any]:
    """Calls `function`, named as `module:name` so that this process never imports torch. Raises RuntimeError."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(call_here, function, arguments).result()


def call_here(function: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
    os.dup2(2, 1)  # standard output is for the benchmark's lines alone
    try:
        return dict(pkgutil.resolve_name(function)(*arguments))
    except Exception as error:
        traceback.print_exc()
        raise RuntimeError(f"{type(error).__name__}: {error}") from None
