"""The TorchX component: what it asks of each scheduler, and real jobs on this machine."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
from importlib import resources
from pathlib import Path

import pytest
from torchx.runner import config, get_runner
from torchx.specs.finder import get_component

from recsys.launch.components import train
from recsys.launch.node import loopback_store

JOB = ["sim-soft", "--data", "/data/dataset", "--out", "/data/run"]

# A stand-in for the trainer, which fails with the exit codes that it is given, one a try.
PROBE = """
import json, os, pathlib, sys
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
port = f":{int(os.environ['MASTER_PORT']):04X}"
tables = [path for path in pathlib.Path("/proc/net").glob("tcp*")]
sockets = [line.split() for path in tables for line in path.read_text().splitlines()]
listening = [s[1].removesuffix(port) for s in sockets if s[1].endswith(port) and s[3] == "0A"]
log = pathlib.Path(f"rank{dist.get_rank()}.jsonl")
with log.open("a") as file:
    threads = os.environ["OMP_NUM_THREADS"]
    print(json.dumps({"total": int(total), "listening": listening, "threads": threads}), file=file)
dist.barrier()
dist.destroy_process_group()
if os.environ["RANK"] == "1":
    sys.exit(int(sys.argv[len(log.read_text().splitlines())]))
"""


def dry_run(scheduler, monkeypatch, *options):
    """The request that the shipped example for this scheduler makes."""
    example = resources.files("recsys.launch") / f"{scheduler}.torchxconfig"
    monkeypatch.setenv("TORCHXCONFIG", str(example))
    scheduler = config.get_config(prefix="cli", name="run", key="scheduler")
    settings = {}
    config.apply(scheduler, settings)
    with get_runner(component_defaults=config.load_sections(prefix="component")) as runner:
        arguments = [*options, "--", *JOB]
        return runner.dryrun_component("recsys.train", arguments, scheduler, settings).request


def after(arguments, option):
    return arguments[arguments.index(option) + 1]


def test_slurm_asks_for_every_node_and_requeues(monkeypatch):
    request = dry_run("slurm", monkeypatch)
    script = request.materialize()
    assert script.count("--cpus-per-task=64 --mem=256000 --gpus-per-task=8") == 2
    assert script.count("-m recsys train " + " ".join(JOB)) == 2
    assert "--partition=gpu" in script
    assert "TORCHX_MAX_RETRIES=3" in script
    nodes = list(request.replicas.values())
    assert [after(node.args, "--node") for node in nodes] == ["0", "1"]
    assert after(nodes[1].args, "--host-variable") == "SLURM_JOB_NODELIST_HET_GROUP_0"
    assert len({(after(node.args, "--port"), node.env["RECSYS_JOB_ID"]) for node in nodes}) == 1


@pytest.mark.filterwarnings(r"ignore:\s*Role train configured with restarts")
def test_kubernetes_gets_image_gpus_mounts_and_retries(monkeypatch):
    options = ["-j", "3x4", "--gpu", "4", "--cpu", "20", "--port", "29400"]
    job = dry_run("kubernetes", monkeypatch, *options).resource["spec"]
    assert job["maxRetry"] == 3
    assert len(job["tasks"]) == 3
    ids = set()
    for node, task in enumerate(job["tasks"]):
        assert {policy["action"] for policy in task["policies"]} == {"RestartJob"}
        pod = task["template"].spec
        (container,) = pod.containers
        assert container.image == "registry.example.com/lifelong-recsys:0.1.0"
        limits = container.resources.limits
        assert limits == {"cpu": "20000m", "memory": "128000M", "nvidia.com/gpu": "4"}
        assert container.volume_mounts[-1].mount_path == "/data"
        assert pod.volumes[-1].persistent_volume_claim.claim_name == "recsys-data"
        assert container.ports[0].container_port == 29400
        assert after(container.command, "--node") == str(node)
        assert container.command[-len(JOB) :] == JOB
        ids |= {variable.value for variable in container.env if variable.name == "RECSYS_JOB_ID"}
    assert len(ids) == 1


def test_each_submission_has_its_own_id():
    first, second = (train(*JOB).roles[0].env["RECSYS_JOB_ID"] for _ in range(2))
    assert first != second


def test_arguments_stay_text(monkeypatch):
    odd = ["my $HOME/run", "${app_id}", "$$", "a'b\"c; `d`"]
    (node,) = dry_run("local", monkeypatch, "--", *odd).role_params["train"]
    start = node.args.index("train") + 1
    assert node.args[start : start + len(odd)] == odd


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"j": "2"}, "NODESxPROCS"),
        ({"j": "0x1"}, "NODESxPROCS"),
        ({"j": "1x8", "gpu": 4}, "8 GPUs"),
        ({"port": 70_000}, "--port"),
        ({"max_retries": -1}, "negative"),
    ],
)
def test_a_wrong_shape_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        train(*JOB, **options)


def test_a_port_in_use_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="2"):
        loopback_store(taken.getsockname()[1])
    assert "choose another --port" in capsys.readouterr().err


def test_the_builtin_components_stay_available():
    assert get_component("dist.ddp").fn_name == "ddp"


def run_probe(folder, *exit_codes):
    (folder / "probe.py").write_text(PROBE)
    node = "--nodes 1 --processes 2 --node 0 --port 0 --cpus 1 --retries 3 --host-variable X"
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    return subprocess.run(
        [sys.executable, "-m", "recsys.launch.node", *node.split(), "--", "probe.py", *exit_codes],
        cwd=folder,
        env=environment | {"TORCHX_JOB_ID": "local_cwd://torchx/probe"},
        capture_output=True,
        text=True,
    )


def test_a_local_job_stays_on_loopback_and_retries_a_crash_but_not_a_mistake(tmp_path):
    result = run_probe(tmp_path, "1", "2", "0")
    assert result.returncode == 2, result.stderr
    assert "rank 1 failed with exit code 1" in result.stderr
    assert "Traceback" not in result.stderr
    tries = [json.loads(line) for line in (tmp_path / "rank0.jsonl").read_text().splitlines()]
    threads = str(max(1, len(os.sched_getaffinity(0)) // 2))
    assert tries == [{"total": 3, "listening": ["0100007F"], "threads": threads}] * 2


def test_two_nodes_train_one_model_and_a_second_job_cannot_take_its_folder(data, tmp_path):
    torchx = Path(sysconfig.get_path("scripts")) / "torchx"
    job = ["sim-soft", "--data", data, "--out", "run", "train.max_steps=3", "train.batch_size=64"]

    def submit(shape):
        return subprocess.run(
            [torchx, "run", "-s", "local_cwd", "recsys.train", "-j", shape, "--", *job],
            cwd=tmp_path,
            env=os.environ | {"PATH": os.defpath},  # as if the environment were not activated
            capture_output=True,
            text=True,
        )

    first = submit("2x1")
    assert first.returncode == 0, first.stderr
    metrics = (tmp_path / "run" / "metrics.json").read_text()
    assert json.loads(metrics)["train"]["steps"] == 3
    assert json.loads(metrics)["train"]["samples"] == 3 * 64

    second = submit("1x1")
    assert second.returncode != 0
    assert "--resume" in second.stderr
    assert "Traceback" not in second.stderr
    assert (tmp_path / "run" / "metrics.json").read_text() == metrics
