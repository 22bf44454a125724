"""A mixed set of torch, TorchRec and FBGEMM is refused, with the command that mends it."""

import subprocess
import sys

import pytest

from recsys.errors import UserError
from recsys.stack import Stack


@pytest.mark.parametrize(
    ("stack", "command"),
    [
        # What pip makes of an environment that had a CPU torch already.
        (
            Stack("2.13.0+cpu", "1.9.2", "1.9.0", gpu_torch=False, gpu_fbgemm=True),
            "--no-deps 'torchrec==1.8.*' 'fbgemm-gpu-cpu==1.8.*'",
        ),
        (
            Stack("2.14.1+cpu", "1.9.2", "1.9.0", gpu_torch=False, gpu_fbgemm=True),
            "--no-deps 'torchrec==1.9.*' 'fbgemm-gpu-cpu==1.9.*'",
        ),
        (
            Stack("2.14.1+cu130", "1.8.0", "1.9.0", gpu_torch=True, gpu_fbgemm=True),
            "--no-deps 'torchrec==1.9.*' 'fbgemm-gpu==1.9.*'",
        ),
        (
            Stack("2.13.0", "1.8.0", None, gpu_torch=True, gpu_fbgemm=False),
            "--no-deps 'torchrec==1.8.*' 'fbgemm-gpu==1.8.*'",
        ),
        (
            Stack("2.4.1", "0.8.0", "0.8.0", gpu_torch=True, gpu_fbgemm=True),
            "'torch==2.14.*' 'torchrec==1.9.*' 'fbgemm-gpu==1.9.*'",
        ),
    ],
)
def test_a_mixed_set_gets_the_command_that_mends_it(stack, command):
    with pytest.raises(UserError) as error:
        stack.check()
    assert stack.torch in str(error.value)
    assert str(error.value).endswith(f"-m pip install {command}")


def test_the_installed_set_loads_without_a_word():
    program = "import recsys.stack; recsys.stack.load(); import torchrec"
    result = subprocess.run(
        [sys.executable, "-W", "default", "-c", program], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
