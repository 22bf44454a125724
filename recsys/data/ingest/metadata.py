"""Items and users as their files describe them, and items as their events do."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from recsys.data.codec import values
from recsys.data.codec.vocabulary import VocabularyBuilder
from recsys.data.ingest.reading import ROW, Reader
from recsys.data.ingest.report import DIRT, Report
from recsys.data.ingest.sources import Source
from recsys.data.ingest.spill import ITEM
from recsys.data.ingest.survey import Survey
from recsys.data.store import Array

OWNER = "@owner"  # the code of the item or user that a row describes
_ODD_IDS = {
    "may stand for a missing one": r"^(?i:null|nan|none|n/?a|\\N|<NA>)$",
    "look like integers saved as floats": r"^\d+\.0$|^\d\.\d+[eE]\+\d+$",
}


def read_metadata(
    reader: Reader, sources: Sequence[Source], key: str, ids: VocabularyBuilder
) -> pl.DataFrame | None:
    """A row for each id, with its provisional code. Of two that differ, the later stands."""
    if not sources:
        return None
    dirt = Report()  # a trace is a share of these files, not of the log
    frames = [frame for source in sources for frame in reader.batches(source, dirt)]
    if not frames:
        dirt.check(reader.options.allow)
        return pl.DataFrame(schema={OWNER: pl.Int32, ROW: pl.Int64})
    frames = [frame.with_columns(values.as_ids(frame[key])) for frame in frames]
    table = _joined(frames)
    if len(nameless := table.filter(pl.col(key).is_null())):
        dirt.found("missing", len(nameless), f"{reader.place(nameless[ROW][0])}: {key} is missing")
        table = table.drop_nulls(key)
    table = table.with_columns(pl.Series(OWNER, ids.add(table[key])))

    owner = table[OWNER].to_numpy()
    repeated = table.filter(np.bincount(owner)[owner] > 1)
    if len(repeated):
        versions = repeated.filter(repeated.drop(ROW).hash_rows().is_first_distinct())
        if len(second := versions.filter(~pl.col(OWNER).is_first_distinct())):
            example = f"{reader.place(second[ROW][0])}: {key} {second[key][0]!r} is listed again"
            dirt.found("two-metadata", second[OWNER].n_unique(), f"{example}; the last row stands")
        if copies := len(repeated) - len(versions):
            reader.report.note(f"repeated rows for one {key}, merged", copies, repeated[key][0])
        table = table.filter(pl.col(OWNER).is_last_distinct())
    dirt.check(reader.options.allow)
    for kind, finding in dirt.dirt.items():
        reader.report.note(
            f"in the {sources[0].table.kind} file, {', '.join(DIRT[kind])}",
            finding.count,
            finding.example,
        )
    return table.drop(key)


def _joined(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """A column that is a list in one file and not in another becomes text in all."""
    lists = {name for frame in frames for name, dtype in frame.schema.items() if dtype.is_nested()}
    for name in lists:
        if len({frame.schema[name] for frame in frames if name in frame}) > 1:
            frames = [f.with_columns(values.as_texts(f[name])) if name in f else f for f in frames]
    return pl.concat(frames, how="diagonal_relaxed")


def carried_metadata(survey: Survey, described: Array) -> pl.DataFrame | None:
    """The category and author of each item's first event, so that no later one shapes a score.

    Conflicts count only for items that are not `described` elsewhere.
    """
    if survey.carried is None:
        return None
    versions = survey.carried.sort(ITEM, "timestamp", *survey.roles, nulls_last=True)
    first = pl.col(ITEM).is_first_distinct()
    differs = [pl.col(role).ne_missing(pl.col(role).first().over(ITEM)) for role in survey.roles]
    stated = [pl.col(role).is_not_null() for role in survey.roles]
    later = versions.filter(~described[versions[ITEM].to_numpy()])
    later = later.filter(pl.any_horizontal(a & b for a, b in zip(differs, stated, strict=True)))
    if len(later):
        row = later.sort(ROW).head(1)
        item = survey.spill.items.current.texts(row[ITEM].to_numpy())[0]
        example = (
            f"{survey.reader.place(row[ROW][0])}: item {item!r} has another "
            f"{' or '.join(survey.roles)} than in its first event, which stands"
        )
        total = int(survey.item_is_used.sum())
        survey.reader.report.found("two-metadata", later[ITEM].n_unique(), example, of=total)
    return versions.filter(first).select(*survey.roles, ROW, pl.col(ITEM).alias(OWNER))


def listed(table: pl.DataFrame | None, size: int) -> Array:
    """Whether `table` has a row for each code."""
    mask = np.zeros(size, bool)
    if table is not None:
        mask[table[OWNER].to_numpy()] = True
    return mask


def note_odd_ids(survey: Survey, role: str, column: str, used: Array) -> None:
    """Ids are kept as written, but some look like what an export did to them."""
    ids = survey.spill.items if column == ITEM else survey.spill.users
    texts = ids.current.texts(np.arange(ids.size))
    for what, pattern in _ODD_IDS.items():
        if (odd := used & texts.str.contains(pattern).to_numpy()).any():
            example = first_use(survey, column, odd)
            survey.reader.report.note(
                f"{role}s that {what}, kept as written", int(odd.sum()), example
            )


def first_use(survey: Survey, column: str, wanted: Array) -> str:
    """Where the log has one of the `wanted` users or items."""
    ids = survey.spill.items if column == ITEM else survey.spill.users
    for part in survey.parts([column, ROW]):
        if len(rows := part.filter(wanted[part[column].to_numpy()]).sort(ROW).head(1)):
            name = ids.current.texts(rows[column].to_numpy())[0]
            return f"{survey.reader.place(rows[ROW][0])}: {name!r}"
    raise AssertionError("the survey counted an id that the log does not have")
