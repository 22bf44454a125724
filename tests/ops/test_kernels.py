import os
import subprocess
import sys

# Each child stands for a run of its own, which compiles and caches the kernels for one width.
SCRIPT = """
import os

import torch

from recsys.ops.indexed import dot

def square(width):
    return dot(torch.ones(1, 1, width), torch.ones(1, width), torch.zeros(1, 1).long()).item()

for width in (16, 32):
    if not os.fork():
        square(width)
        os._exit(0)
    os.wait()
print(square(16), square(32))
"""
HALVING = """
from recsys.ops.compiling import compiled

@compiled()
def half(x):
    return x // 2

print(half(7), half(7.0), len(half.stats.cache_hits))
"""


def test_kernels_that_separate_runs_cached_keep_their_own_widths(tmp_path):
    command = [sys.executable, "-c", SCRIPT]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout == "16.0 32.0\n", done.stderr


def test_a_cached_file_for_other_types_is_never_run(tmp_path):
    (tmp_path / "halving.py").write_text(HALVING)

    def run():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, tmp_path / "halving.py"]
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

    assert [run(), run()] == ["3 3.0 0\n", "3 3.0 2\n"]
    first, second = sorted(tmp_path.rglob("*.nbc"))
    first.write_bytes(second.read_bytes())  # as when two processes took the first number
    assert [run(), run()] == ["3 3.0 1\n", "3 3.0 2\n"]
