"""What each node of a TorchX job runs: torchrun, set up with what is known only on that node."""

import argparse
import logging
import os
import socket
import sys

import torch.distributed.run as torchrun
from torch.distributed import TCPStore
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

LOOPBACK = "127.0.0.1"
USER_ERROR = 2  # the exit code of a mistake, which another try would only repeat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--nodes", "--processes", "--node", "--port", "--cpus", "--retries"):
        parser.add_argument(option, type=int, required=True)
    parser.add_argument("--host-variable", required=True, help="holds the first node's address")
    parser.add_argument("program", nargs="+", help="what torchrun starts")
    job = parser.parse_args()

    # Under TorchX's local scheduler, all the "nodes" are this machine.
    local = os.environ.get("TORCHX_JOB_ID", "").startswith("local_cwd:")
    cores = len(os.sched_getaffinity(0))
    cores = cores // job.nodes if local else min(cores, job.cpus)
    threads = os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // job.processes)))
    os.environ.setdefault("NUMBA_NUM_THREADS", threads)
    os.environ.setdefault("POLARS_MAX_THREADS", threads)

    # Some schedulers name the first node to every node but itself.
    host = LOOPBACK if local or job.nodes == 1 else os.environ.get(job.host_variable, "localhost")
    if host == LOOPBACK:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # `run` says which rank failed in one line, after the rank's own message.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)

    # A cluster's scheduler retries the whole job. The local one never does.
    retries = job.retries if local and job.nodes == 1 else 0
    try:
        while (code := run(job, host)) not in (0, USER_ERROR) and retries:
            retries -= 1
            print("recsys: starting again", file=sys.stderr)
    except SignalException as stop:  # torchrun has passed the signal on, and waited for the ranks
        return 128 + stop.sigval
    return code


def run(job: argparse.Namespace, host: str) -> int:
    """Start this node's ranks once, and return the exit code of the first to fail."""
    store = loopback_store(job.port) if host == LOOPBACK and job.node == 0 else None
    arguments = [
        *("--nnodes", job.nodes, "--nproc-per-node", job.processes, "--node-rank", job.node),
        *("--master-addr", host, "--master-port", store.port if store else job.port),
        *job.program,
    ]
    try:
        torchrun.run(torchrun.parse_args(map(str, arguments)))
    except ChildFailedError as error:
        rank, failure = next(iter(error.failures.items()))  # torchrun stopped the later ones
        print(f"recsys: rank {rank} failed with exit code {failure.exitcode}", file=sys.stderr)
        return failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode
    return 0


def loopback_store(port: int) -> TCPStore:
    """torchrun's own store would listen on every interface. It joins this one instead."""
    try:
        server = socket.create_server((LOOPBACK, port))
    except OSError as error:
        print(f"error: {error.strerror}: choose another --port", file=sys.stderr)
        sys.exit(USER_ERROR)
    return TCPStore(
        LOOPBACK,
        server.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=server.detach(),
    )


if __name__ == "__main__":
    sys.exit(main())
