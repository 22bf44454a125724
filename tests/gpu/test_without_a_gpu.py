"""Triton's interpreter checks what the kernels compute, and its compiler that they are legal."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from recsys.ops.paths import forced
from recsys.ops.search import top_k
from tests.gpu.devices import INTERPRETED, PATHS
from tests.ops.test_indexed import attend
from tests.ops.test_search import problem

H100, SHARED_MEMORY = GPUTarget("cuda", 90, 32), 64 * 1024  # the memory of far smaller GPUs


@pytest.mark.skipif("triton" in PATHS, reason="the kernels' tests run in this process")
def test_the_kernels_pass_their_tests_in_the_interpreter():
    """In another process, as Triton reads the setting when it is imported."""
    command = [sys.executable, "-m", "pytest", Path(__file__).parent, "-k", "triton"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def compiled(monkeypatch):
    """A launch compiles its kernel for those arguments, and runs nothing."""
    if INTERPRETED:
        pytest.skip("the interpreter replaces the compiler")
    kernels = []

    def run(kernel, *args, grid, warmup, **options):
        given = dict(zip(kernel.arg_names, args, strict=False))
        given |= {name: options.pop(name) for name in kernel.arg_names[len(args) :]}
        fixed = {p.name for p in kernel.params if p.is_constexpr or given[p.name] is None}
        types = {n: "constexpr" if n in fixed else mangle_type(v) for n, v in given.items()}
        pointers = [i for i, value in enumerate(given.values()) if torch.is_tensor(value)]
        aligned = {(i,): [["tt.divisibility", 16]] for i in pointers}
        source = ASTSource(kernel, types, {name: given[name] for name in fixed}, aligned)
        kernels.append(triton.compile(source, H100, options))
        assert kernels[-1].asm["cubin"] and kernels[-1].metadata.shared <= SHARED_MEMORY

    monkeypatch.setattr(JITFunction, "run", run)
    with forced("triton"):
        yield kernels


@pytest.mark.parametrize(("heads", "biased"), [(1, False), (4, True)])
def test_the_scan_compiles(compiled, heads, biased):
    (_, _, slots, start, stop), bias = problem(0, 300, heads, 9, biased, torch.float32)
    top_k(torch.ones(9, heads, 64), torch.ones(9, 64), slots.int(), start, stop, 100, bias)
    assert [kernel.name for kernel in compiled] == ["_scan"]
    assert "mma." not in compiled[0].asm["ptx"]  # tensor cores would round the scores


@pytest.mark.parametrize(("heads", "width"), [(4, 64), (1, 6)])
def test_the_attention_compiles(compiled, heads, width):
    table = torch.ones(3, width, requires_grad=True)
    attend(torch.ones(2, heads, width), table, torch.zeros(2, 100).long()).sum().backward()
    assert {kernel.name for kernel in compiled} == {"_dot", "_pool", "_spread"}
