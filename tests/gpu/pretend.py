"""A pretend accelerator: it computes on the CPU, but has a GPU's rules and counts its waits."""

import traceback
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

import recsys

DEVICE = torch.device("meta")  # the one other device that every build of torch knows
aten = torch.ops.aten
_COPIES = (aten._to_copy.default, aten.copy_.default)
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_READS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        remote = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=DEVICE)
        remote.held = held
        return remote

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise RuntimeError("used outside `accelerator()`")

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Remote({tuple(self.shape)})"


class _Rules(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        reads_remote = any(isinstance(t, Remote) for t in tensors)
        writes_remote = kwargs["device"] == DEVICE if kwargs.get("device") else reads_remote
        if not (reads_remote or writes_remote):
            return op(*args, **kwargs)
        reads_host = any(t.dim() and not isinstance(t, Remote) for t in tensors)
        if op in _COPIES:
            waits = (reads_host or not writes_remote) and not kwargs.get("non_blocking")
        elif reads_host:
            raise RuntimeError(f"{op} mixes devices")
        elif op in _INDEXING:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = _READS & set(op.tags) and "output_size" not in kwargs
        if waits:
            frames = traceback.extract_stack()
            ours = [f.filename for f in frames if f.filename.startswith(recsys.__path__[0])]
            self.waits.append(Path(ours[-1]).name if ours else op.name())

        held, options = tree_map_only(Remote, lambda t: t.held, (args, kwargs))
        out = op(*held, **options | ({"device": "cpu"} if "device" in options else {}))
        if not writes_remote:
            return out
        out = tree_map_only(torch.Tensor, Remote, out)
        if torch.Tag.inplace_view in op.tags:
            return return_and_correct_aliasing(op, args, kwargs, out)
        return out


@contextmanager
def accelerator():
    """Yields a list that gains the name of a source file each time the host would wait."""
    make = torch.tensor

    def tensor(data, device=None, **options):  # torch's own drops the data on this device
        return make(data, **options).to(device)

    with (
        mock.patch("torch.autocast", lambda *_, **__: nullcontext()),  # it refuses this device
        mock.patch("torch.tensor", tensor),
        _Rules() as rules,
    ):
        yield rules.waits
