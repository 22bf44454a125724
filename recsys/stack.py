"""Load torch, FBGEMM and TorchRec, or say how to mend an install in which they cannot work.

The three are released in matching sets, but none names the others' versions, so pip is free to mix
them. A mixed set fails with an undefined symbol, or crashes.
"""

import ctypes
import logging
import shlex
import sys
import warnings
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata, util

from recsys.errors import UserError

# torch's release -> the release of TorchRec and of FBGEMM that goes with it.
MATCHING = {"2.11": "1.6", "2.13": "1.8", "2.14": "1.9"}
NVML = "libnvidia-ml.so.1"
# Logger -> how a message begins that every ordinary run would print, and that no user can act on.
NOISE = {
    "torch.fx._symbolic_trace": "is_fx_tracing will return true",
    "torchrec.distributed.planner.storage_reservations": "There is a known issue with TorchRec's",
    "torchrec.distributed.planner.types": "The topology was constructed directly",
}


@dataclass(frozen=True)
class Stack:
    """The installed versions (None where one is missing), and which builds are for GPUs."""

    torch: str
    torchrec: str | None
    fbgemm: str | None
    gpu_torch: bool
    gpu_fbgemm: bool

    @classmethod
    def installed(cls) -> "Stack":
        import torch

        # PyPI has the CPU build under a name of its own; other indexes mark it `+cpu`.
        fbgemm = _version("fbgemm-gpu")
        return cls(
            torch=torch.__version__,
            torchrec=_version("torchrec"),
            fbgemm=fbgemm or _version("fbgemm-gpu-cpu"),
            gpu_torch=bool(torch.version.cuda or torch.version.hip),
            gpu_fbgemm=fbgemm is not None and not fbgemm.endswith("+cpu"),
        )

    def check(self) -> None:
        """Refuse a set that does not match, with the command that mends it."""
        wanted = MATCHING.get(_release(self.torch))
        if wanted is None:
            newest, wanted = list(MATCHING.items())[-1]
            raise UserError(
                f"torch {self.torch} is not supported. To mend it, run:\n"
                + _reinstall(f"torch=={newest}.*", f"torchrec=={wanted}.*", _fbgemm(wanted, True))
            )
        found = {_release(version or "") for version in (self.torchrec, self.fbgemm)}
        if found != {wanted} or (self.gpu_fbgemm and not self.gpu_torch):
            raise UserError(
                f"torch {self.torch} needs torchrec {wanted} and "
                f"{'' if self.gpu_torch else 'the CPU build of '}FBGEMM {wanted}, but found "
                f"torchrec {self.torchrec or 'missing'} and FBGEMM {self.fbgemm or 'missing'}"
                f"{' for GPUs' if self.gpu_fbgemm else ''}. To mend it, run:\n"
                + _reinstall("--no-deps", f"torchrec=={wanted}.*", _fbgemm(wanted, self.gpu_torch))
            )


@cache
def load() -> None:
    """Check the installed set and import it quietly. Call this before importing torchrec."""
    stack = Stack.installed()
    stack.check()
    if stack.gpu_fbgemm:
        _provide_nvml(stack)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import_module("torchrec")
    warnings.filterwarnings("ignore", "HeuristicalStorageReservation", FutureWarning)
    for logger, start in NOISE.items():
        _silence(logger, start)


def _silence(logger: str, start: str) -> None:
    logging.getLogger(logger).addFilter(lambda record: not str(record.msg).startswith(start))


def _provide_nvml(stack: Stack) -> None:
    """FBGEMM for CUDA links against a driver library: with no driver, load a stub by its name."""
    try:
        ctypes.CDLL(NVML)
    except OSError:
        stub = util.find_spec("recsys._nvml_stub")
        if stub is None:  # there was no C compiler when this package was built
            raise UserError(
                "FBGEMM is built for CUDA, but this machine has no NVIDIA driver. "
                "To take its CPU build, run:\n"
                + _reinstall("--no-deps", _fbgemm(MATCHING[_release(stack.torch)], False))
            ) from None
        ctypes.CDLL(stub.origin, mode=ctypes.RTLD_GLOBAL)


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _fbgemm(release: str, gpu: bool) -> str:
    return f"fbgemm-gpu{'' if gpu else '-cpu'}=={release}.*"


def _reinstall(*arguments: str) -> str:
    # FBGEMM's two builds own the same files, so both go before either comes.
    pip = f"{shlex.quote(sys.executable)} -m pip"
    return (
        f"  {pip} uninstall -y fbgemm-gpu fbgemm-gpu-cpu\n  {pip} install {shlex.join(arguments)}"
    )
