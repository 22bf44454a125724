"""`recsys compare`: train configs over seeds on one dataset, and say which to use."""

import gc
import json
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from recsys.config import Config, comparison, load
from recsys.data.dataset import Dataset
from recsys.data.store import POSITIVE
from recsys.errors import UserError
from recsys.evaluation import report
from recsys.evaluation.standings import Contender, standings
from recsys.training import world
from recsys.training.compare.folder import Folder
from recsys.training.compare.measure import measure
from recsys.training.engine import Engine
from recsys.training.run import Run
from recsys.training.tasks import task_for
from recsys.training.trainer import train

Split = Literal["valid", "test"]


def compare(
    configs: str | Path | Sequence[str | Path],
    data: str | Path,
    out: str | Path,
    overrides: comparison.Overrides = (),
    *,
    seeds: int = 3,
    sweep: comparison.Sweep = (),
    split: Split = "test",
) -> dict[str, Any]:
    """Train and measure what `out` still lacks, and report on all that it then holds.

    A config is a preset or a YAML file, or a variant of one, such as `din:train.lr=0.01`.
    Returns what `results.json` holds; a run that failed is listed there under `failures`.
    """
    asked = comparison.entries(
        [configs] if isinstance(configs, str | Path) else configs, overrides, sweep
    )
    most = comparison.MOST_RUNS // len(asked)
    if not 1 <= seeds <= most:
        raise UserError(f"--seeds is from 1 to {most:,} here, not {seeds}")
    dataset, folder = Dataset.open(data), Folder(Path(out))
    _check(dataset, split)
    held = folder.add([entry for entry, _ in asked], dataset)

    todo, named = [], comparison.names(held)
    for number in range(seeds):  # all configs once before any twice: an early stop loses least
        for entry, config in asked:
            seed = config.train.seed + number
            name = next(name for name, e in zip(named, held, strict=True) if entry.replaces(e))
            todo.append((name, load(config, {"train.seed": seed}), folder.run(entry, seed)))
    failures = _run_all(todo, dataset, split)
    with folder.locked():
        return _report(folder, dataset, split, failures)


def _check(dataset: Dataset, split: Split) -> None:
    if split not in ("valid", "test"):
        raise UserError(f"the split is valid or test, not '{split}'")
    if world.join().size > 1:
        raise UserError("compare runs in one process: start it without torchrun or TorchX")
    if not len(rows := dataset.rows(split)):
        raise UserError(f"{dataset.path} has no {split} rows")
    for name in dataset.schema.labels[:1]:
        if (dataset.histories.codes[name][rows] == POSITIVE).mean() in (0, 1):
            raise UserError(f"the {split} rows of {dataset.path} all have the same label")


def _run_all(
    todo: Sequence[tuple[str, Config, Run]], dataset: Dataset, split: Split
) -> list[dict[str, Any]]:
    """A config's first failure ends its turn."""
    failures, warm = dict[str, dict[str, Any]](), set()
    for count, (name, config, run) in enumerate(todo, 1):
        if name in failures or (run.folder / f"{split}.json").exists():
            continue
        print(f"[{count}/{len(todo)}] {name}, seed {config.train.seed}", file=sys.stderr)
        try:
            if not (run.folder / "metrics.json").exists():
                if (kinds := frozenset(t.type for t in config.model.towers.values())) not in warm:
                    _warm_up(config, dataset)
                    warm.add(kinds)
                train(config, dataset.path, run.folder, resume=True)
            run.write(f"{split}.json", json.dumps(measure(run, dataset, split)))
        except Exception as error:  # whatever it was, the other runs are still wanted
            expected = isinstance(error, UserError | OSError)
            print(f"failed: {error}" if expected else traceback.format_exc(), file=sys.stderr)
            message = str(error) if expected else f"{type(error).__name__}: {error}"
            failures[name] = {"name": name, "seed": config.train.seed, "error": message}
        gc.collect()  # sharded tables are held in reference cycles
    return list(failures.values())


def _warm_up(config: Config, dataset: Dataset) -> None:
    """One step that is thrown away, or the first model would be charged for compiling kernels."""
    engine = Engine(config, dataset, world.join())
    task = task_for(engine, dataset.rows("train"))
    engine.refresh()
    engine.step(0, *engine.share(task.rows(task.warmup_steps)))
    del engine, task
    gc.collect()


def _report(
    folder: Folder, dataset: Dataset, split: Split, failures: list[dict[str, Any]]
) -> dict[str, Any]:
    measured = [
        (e, runs) for e in folder.entries(dataset) if (runs := folder.measurements(e, split))
    ]
    if not measured:
        causes = (f"\n  {each['name']}: {each['error']}" for each in failures)
        raise UserError(f"every run failed:{''.join(causes)}")
    listed = [entry for entry, _ in measured]
    contenders = [
        Contender(
            name,
            {
                "config": entry.source,
                "overrides": entry.overrides,
                "swept": entry.swept,
                "runs": entry.folder,
            },
            runs,
        )
        for name, (entry, runs) in zip(comparison.names(listed), measured, strict=True)
    ]
    target = folder.path if split == "test" else folder.path / split
    results = {
        "data": dataset.path.resolve().name,
        "split": split,
        "protocol": "leave-one-out" if dataset.leave_one_out else "time split",
        "negatives": measured[0][1][0]["metrics"].get("negatives"),
        "overrides": comparison.shared_overrides(listed),
        "report": str(target / "report.html"),
        "failures": failures,
    } | standings(contenders)
    report.write(results, target)
    return results
