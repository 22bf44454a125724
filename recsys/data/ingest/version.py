"""One version of a dataset, from its sources to its folders: the passes in their order."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import polars as pl

from recsys.data import views
from recsys.data.codec.features import Buckets, Encoder
from recsys.data.codec.rules import KNOWN_AT, Rules
from recsys.data.codec.vocabulary import PARTS
from recsys.data.dataset import Dataset
from recsys.data.ingest import split as splitting
from recsys.data.ingest.entities import Entities
from recsys.data.ingest.features import EventFeatures
from recsys.data.ingest.labels import rules_for
from recsys.data.ingest.options import FIXED, INHERITED
from recsys.data.ingest.reading import Reader
from recsys.data.ingest.segment import write_segment
from recsys.data.ingest.sources import Source
from recsys.data.ingest.spill import EVENT_KEY, Spill
from recsys.data.ingest.survey import Survey, shared_event_id
from recsys.data.layout import Arrays, Split, Version
from recsys.data.store import Schema


def build_version(
    sources: Mapping[str, list[Source]],
    reader: Reader,
    held: Dataset | None,
    folders: tuple[Path, Path, Path],
    progress: Callable[[str], None],
) -> Version:
    """Fill `folders`: the version's, its view's, and one for scratch. `held` is what it extends."""
    options, report = reader.options, reader.report
    tables, view, segment = Arrays(folders[0]), Arrays(folders[1]), Arrays(folders[0] / "events")
    segment.folder.mkdir()
    rules = rules_for(options, held, reader.columns(sources["events"]))
    cuts = splitting.given_cuts(options, rules.clock)

    progress("reading")
    spill = Spill(folders[2], held.codec if held else None)
    spill.read(reader, sources["events"], rules)
    entities = Entities(sources, reader, spill, held)
    reader.check_names_were_found(inherited=held.meta.settings if held else {})

    progress(f"checking {spill.rows:,} events")
    survey = Survey(spill, reader, (held.meta.start, held.end) if held else None)
    codes = entities.settle(survey)
    if held:
        features = EventFeatures.extend(survey, held)
    else:
        split, training = _first_split(survey, cuts)
        features = EventFeatures.fit(survey, training, rules)
    survey.times.clear()

    progress("sorting and writing")
    columns = write_segment(segment, survey, codes, features, rules, held)
    views.write_events(view, segment, held.view if held else None, columns)
    time, request_time = view["time"], views.column_of(view, "request_time")
    start, end = int(request_time.min()), int(time.max()) + 1
    if held:
        times = np.concatenate([request_time[rows] for rows in views.scored(view)])
        split = splitting.moved(times, held, *cuts)
    elif split.leave_one_out:
        split = Split(leave_one_out=True, valid_from=end, test_from=end)
    views.write_indexes(view, split)
    splitting.check(view, split, start, end, report)
    _check_event_ids(view, survey)

    progress("building the catalogue")
    users, items = entities.build(view, split)
    encoders = {f"event.{name}": encoder for name, encoder in features.encoders.items()}
    for owner in (users, items):
        encoders |= {f"{owner.owner}.{name}": encoder for name, encoder in owner.encoders.items()}
        for name, bags in owner.bags.items():
            tables.update({f"bags.{owner.owner}.{name}.{k}": v for k, v in vars(bags).items()})
    for name, vocabulary in entities.vocabularies.items():
        _save(tables, name, vocabulary)
    if entities.vectors is not None:
        tables["item_vectors"] = entities.vectors
    _describe_columns(reader, spill, features, rules)
    settings = options.model_dump(mode="json", include=INHERITED | FIXED)
    version = Version(
        number=held.version + 1 if held else 1,
        fingerprint="",
        sizes=Schema(
            users.size,
            items.size,
            items.sizes,
            users.sizes,
            features.sizes,
            features.labels,
            features.outcomes,
            features.context,
        ),
        split=split,
        start=start,
        end=end,
        events=len(time),
        columns=columns,
        rules=rules,
        encoders={name: _save(tables, name, encoder) for name, encoder in encoders.items()},
        id_types=entities.id_types(),
        time_style=held.meta.time_style if held else spill.time_style,
        has_vectors=entities.vectors is not None,
        settings=held.meta.settings if held else settings,
        report=report.model_dump(),
    )
    version.fingerprint = _fingerprint(version, tables.folder, held)
    return version


def _first_split(survey: Survey, cuts: tuple[int | None, int | None]) -> tuple[Split, pl.DataFrame]:
    """The split, and the sampled rows of its training period."""
    if survey.reader.options.leave_one_out:
        return Split(leave_one_out=True, valid_from=0, test_from=0), survey.sample
    split = splitting.by_time(np.concatenate(survey.times), *cuts)
    return split, survey.sample.filter(pl.col(KNOWN_AT) < split.valid_from)


def _check_event_ids(view: Arrays, survey: Survey) -> None:
    """Two users' events with one id meet only in the index."""
    if not view.path("index.keys").exists():
        return
    keys, positions, checks = view["index.keys"], view["index.positions"], view["event_check"]
    pairs = np.flatnonzero(keys[1:] == keys[:-1])
    if len(pairs := pairs[checks[positions[pairs]] == checks[positions[pairs + 1]]]):
        for part in survey.parts():
            if len(rows := part.filter(pl.col(EVENT_KEY) == keys[pairs[0]])):
                raise shared_event_id(survey.reader, rows)


def _save(tables: Arrays, name: str, encoder: Encoder) -> str:
    """Returns its kind."""
    if isinstance(encoder, Buckets):
        tables[f"edges.{name}"] = encoder.edges
        return "exact" if encoder.exact else "buckets"
    for part in PARTS:
        tables[f"vocabulary.{name}.{part}"] = getattr(encoder, part)
    return "text"


def _describe_columns(reader: Reader, spill: Spill, features: EventFeatures, rules: Rules) -> None:
    roles = {"user_id": "user", "item_id": "item", "timestamp": "time"}
    if KNOWN_AT in spill.schema:
        roles["outcome_time"] = "when the event joins the history"
    if "event_id" in spill.schema:
        roles["event_id"] = "the event's identity"
    for label in rules.labels:
        rule = "" if str(label) == label.name else f": {label}"
        roles[label.name] = f"{'main' if label.name == 'label' else 'further'} label{rule}"
    roles |= {name: features.describe(name) for name in features.encoders if name in spill.schema}
    reader.report.columns = {
        name + (f" ({origin})" if (origin := reader.origins.get(name.split()[-1])) else ""): role
        for name, role in (roles | reader.report.columns).items()
    }
    if reader.unread:
        reader.report.columns["not read"] = ", ".join(sorted(reader.unread))


def _fingerprint(version: Version, folder: Path, held: Dataset | None) -> str:
    """Of the codes and what they mean, but not of how the files spelt them."""
    digest = hashlib.sha256((held.fingerprint if held else "").encode())
    content = {
        "sizes": True,
        "encoders": True,
        "split": {"leave_one_out", "valid_from", "test_from"},
    }
    digest.update(version.model_dump_json(include=content).encode())  # type: ignore[arg-type]
    for path in sorted(folder.rglob("*.npy")):
        if not path.name.endswith(".table.npy"):
            with path.open("rb") as file:
                digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]
