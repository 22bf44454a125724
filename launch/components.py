"""The TorchX components. `torchx run recsys.train --help` shows the options.

TorchX reads this file's annotations as text, and knows `Optional`, `List` and `Dict` only.
"""

import random
import socket
import sysconfig
import uuid
from contextlib import suppress
from typing import Dict, List, Optional

from torchx import specs
from torchx.specs import macros

CPUS_PER_PROCESS = 8
MEMORY_MB_PER_PROCESS = 32_000
# Below those that Linux hands out itself, one of which might be taken before the first node starts.
PORTS = range(20_000, 30_000)
# Run Python from the folder that is given first, where it exists (this machine, or a shared file
# system), else from PATH (an image). The rest are arguments, so the shell never interprets them.
PYTHON = 'PATH="$0:$PATH" exec python3 "$@"'


def train(
    *args: str,
    j: str = "1x1",
    gpu: int = 0,
    cpu: int = 0,
    memMB: int = 0,
    h: Optional[str] = None,
    image: str = "lifelong-recsys",
    mounts: Optional[List[str]] = None,
    env: Optional[Dict[str, str]] = None,
    max_retries: int = 0,
    port: int = 0,
    name: str = "recsys",
) -> specs.AppDef:
    """Run `recsys train` under torchrun, on one node or many.

    Args:
        args: what `recsys train` takes: CONFIG --data DATASET --out RUN [KEY=VALUE]...
        j: NODESxPROCS, the number of nodes and of processes on each
        gpu: GPUs to request for each node: one for each process, or 0
        cpu: CPUs to request for each node; 0 asks for 8 for each process
        memMB: memory to request for each node, in MB; 0 asks for 32,000 for each process
        h: a named TorchX resource, such as aws_p4d.24xlarge, in place of gpu, cpu and memMB
        image: the container image, for schedulers that run one
        mounts: what a container mounts, such as type=volume,src=CLAIM,dst=/data
        env: environment variables, such as NCCL_DEBUG=INFO,OMP_NUM_THREADS=4
        max_retries: how often a failed job is started again; it resumes from its last checkpoint
        port: the first node's port for the rendezvous; 0 picks a free one
        name: the job's name
    """
    nodes, processes = _shape(j)
    if not args:
        raise ValueError("say what to train: recsys.train -- CONFIG --data DATASET --out RUN")
    resource = specs.resource(
        cpu=cpu or CPUS_PER_PROCESS * processes,
        gpu=gpu,
        memMB=memMB or MEMORY_MB_PER_PROCESS * processes,
        h=h,
    )
    if 0 < resource.gpu < processes:
        raise ValueError(f"-j {j} needs {processes} GPUs on each node, not {resource.gpu}")
    if not 0 <= port < 1 << 16 or min(gpu, cpu, memMB, max_retries) < 0:
        raise ValueError("--port is from 0 to 65535, and no resource or retry count is negative")
    # A lone node finds its own port. Several must agree on one beforehand.
    port = port or (_free_port() if nodes > 1 else 0)
    node = [
        *("-m", "recsys.launch.node"),
        *("--nodes", str(nodes), "--processes", str(processes), "--node", macros.replica_id),
        *("--host-variable", macros.rank0_env, "--port", str(port)),
        *("--cpus", str(resource.cpu), "--retries", str(max_retries)),
        *("--", "-m", "recsys", "train"),
        *(arg.replace("$", "$$") for arg in args),  # TorchX would read `$name` as a macro
    ]
    role = specs.Role(
        name="train",
        image=image,
        entrypoint="bash",
        args=["-c", PYTHON, sysconfig.get_path("scripts"), *node],
        # The id is fixed here, so every retry carries it and no other submission does. The trainer
        # takes over an existing run folder only if that has the same id.
        env={"RECSYS_JOB_ID": uuid.uuid4().hex, **(env or {})},
        num_replicas=nodes,
        resource=resource,
        max_retries=max_retries,
        retry_policy=specs.RetryPolicy.APPLICATION,
        port_map={"rendezvous": port} if port else {},
        mounts=specs.parse_mounts(mounts or []),
    )
    return specs.AppDef(name=name, roles=[role])


def _shape(j: str) -> tuple[int, int]:
    nodes, _, processes = j.partition("x")
    if not all(count.isdecimal() and int(count) > 0 for count in (nodes, processes)):
        raise ValueError(f"-j takes NODESxPROCS, such as 1x2 or 4x8, not '{j}'")
    return int(nodes), int(processes)


def _free_port() -> int:
    for port in random.SystemRandom().sample(PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise ValueError("found no free port for the rendezvous: give one with --port")
