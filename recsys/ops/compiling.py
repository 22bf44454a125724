"""Numba's decorator, with the kernels kept on disk between runs."""

import warnings
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import IndexDataCacheFile


def compiled(**options: Any) -> Any:
    """Numba keeps them in NUMBA_CACHE_DIR, else beside the source, else in the user's cache."""

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += _version()  # it names the cache's files
        try:
            kernel = njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # none of those can be written, as in a read-only container
            _warn_once()
            return njit(nogil=True, **options)(function)
        if kernel is not function:  # as it is under NUMBA_DISABLE_JIT
            kernel._cache._cache_file.__class__ = _LabelledFiles
        return kernel

    return decorate


class _LabelledFiles(IndexDataCacheFile):
    """Numba numbers a kernel's files without a lock, so two processes can take the same number.

    Its index may then lead to the code for other types. With its key, such a file is a mere miss.
    """

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        label, data = super().load(key) or (None, None)
        return data if label == key else None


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
