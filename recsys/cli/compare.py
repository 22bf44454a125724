from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

import recsys
from recsys.folders import require


def compare(
    arguments: Annotated[
        list[str],
        Argument(
            metavar="CONFIG|KEY=VALUE",
            help="Presets, YAML files or variants (din:train.lr=0.01), then overrides for all.",
        ),
    ],
    data: Annotated[Path, Option(help="A dataset made by `prepare`.")],
    out: Annotated[Path, Option(help="A new folder, or an earlier comparison to add to.")],
    seeds: Annotated[int, Option(help="How often each config is trained.")] = 3,
    sweep: Annotated[
        list[str] | None, Option(metavar="KEY=V1,V2", help="Try each value. May be repeated.")
    ] = None,
    split: Annotated[Literal["valid", "test"], Option(help="Tune on valid.")] = "test",
) -> None:
    """Train several configs, and say which to use and whether the difference is real."""
    from recsys.config.comparison import entries, is_override

    configs = [argument for argument in arguments if not is_override(argument)]
    overrides = [argument for argument in arguments if is_override(argument)]
    entries(configs, overrides, sweep or ())  # before torch loads, so that a slip is told at once
    require(data, "dataset")
    results = recsys.compare(
        configs, data, out, overrides, seeds=seeds, sweep=sweep or (), split=split
    )
    _show(results)
    if results["failures"]:
        raise Exit(1)


def _show(results: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from recsys.evaluation.standings import title

    main, *others = results["models"][0]["metrics"]
    table = Table(
        title=f"{results['split']} ({results['protocol']}): {results['rows']:,} rows",
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
    )
    table.add_column("model", overflow="fold")
    heads = [title(main), "gap to best (95%)", "", *map(title, others), "train s", "score ms"]
    for head in (*heads, "seeds"):
        table.add_column(head, justify="right", no_wrap=True)
    for model in results["models"]:
        metrics, cost = model["metrics"], model["cost"]
        means = ["-" if m["mean"] is None else f"{m['mean']:.4f}" for m in metrics.values()]
        gap = ""
        if model["verdict"] in ("tied", "behind"):
            gap = "{gap:+.4f} ({gap_interval[0]:+.4f}, {gap_interval[1]:+.4f})".format(
                **metrics[main]
            )
        costs = f"{cost['train_seconds']:,.0f}", f"{cost['request_ms']:.1f}"
        cells = means[0], gap, model["verdict"], *means[1:], *costs, str(len(model["seeds"]))
        table.add_row(Text(model["name"]), *cells)
    console = Console()
    console.width = max(console.width, 100) if console.is_terminal else 160
    console.print(table)
    print("\n".join(results["answer"]))
    for failure in results["failures"]:
        print(f"Failed: {failure['name']}, seed {failure['seed']}: {failure['error']}")
    print(f"Report: {results['report']}")
