"""Numba's decorator, with the kernels kept on disk between runs."""

import warnings
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit


def compiled(**options: Any) -> Any:
    """Numba keeps them in NUMBA_CACHE_DIR, else beside the source, else in the user's cache."""

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += _version()  # it names the cache's files
        try:
            return njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # none of those can be written, as in a read-only container
            _warn_once()
            return njit(nogil=True, **options)(function)

    return decorate


@cache
def _version() -> str:
    """Numba watches only a kernel's own file, and would keep old code of the operators it calls."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return f"_{zlib.crc32(sources):08x}"


@cache
def _warn_once() -> None:
    warnings.warn(
        "compiled kernels cannot be kept, so each start is slow: set NUMBA_CACHE_DIR to a "
        "folder that can be written",
        stacklevel=1,
    )
