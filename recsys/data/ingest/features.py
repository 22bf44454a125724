"""The event features of a version: their encoders, sizes and roles."""

from dataclasses import dataclass

import polars as pl

from recsys.data.codec import values
from recsys.data.codec.features import Encoder
from recsys.data.codec.rules import AMOUNTS, Rules
from recsys.data.codec.vocabulary import Vocabulary, VocabularyBuilder
from recsys.data.dataset import Dataset
from recsys.data.ingest import fitting
from recsys.data.ingest.survey import Survey
from recsys.data.store import COMPLETION, COMPLETION_LEVELS, POSITIVE
from recsys.errors import UserError


@dataclass(frozen=True)
class EventFeatures:
    encoders: dict[str, Encoder]
    labels: tuple[str, ...]
    outcomes: tuple[str, ...]
    context: tuple[str, ...]

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {name: len(encoder) for name, encoder in self.encoders.items()}
        sizes |= dict.fromkeys(self.labels, POSITIVE + 1)
        if all(amount in sizes for amount in AMOUNTS):
            sizes[COMPLETION] = COMPLETION_LEVELS + 1
        return dict(sorted(sizes.items()))

    @classmethod
    def fit(cls, survey: Survey, training: pl.DataFrame, rules: Rules) -> "EventFeatures":
        report, options = survey.reader.report, survey.reader.options
        labels = tuple(label.name for label in rules.labels)
        sources = [label.column for label in rules.labels if label.test]
        encoders = {}
        for name in _feature_columns(survey, rules):
            try:
                encoders[name] = fitting.fit(training[name], options.categorical, None)
            except fitting.UselessError as why:
                report.columns[name] = f"left out: {why}"
        watched = COMPLETION if all(amount in encoders for amount in AMOUNTS) else "play_time"
        if watched in encoders and watched == COMPLETION:
            raise UserError(
                "completion is made from play_time and duration, but the log has a column of that "
                "name: rename it, or pass --ignore completion"
            )
        outcomes = [name for name in ("action", *sources) if name in encoders]
        outcomes += [watched] if "play_time" in encoders else []
        context = tuple(name for name in ("duration",) if name in encoders)
        return cls(
            _filled(encoders, survey), labels, (*dict.fromkeys([*labels, *outcomes]),), context
        )

    @classmethod
    def extend(cls, survey: Survey, dataset: Dataset) -> "EventFeatures":
        """Buckets stay as they were fitted, and vocabularies grow."""
        schema, encoders = dataset.schema, dataset.encoders("event")
        for name in set(_feature_columns(survey, dataset.meta.rules)) - set(encoders):
            survey.reader.report.columns[name] = "left out: the dataset does not have it"
        for name in encoders.keys() - survey.spill.schema.keys():
            survey.reader.report.columns[name] = "not in these files, so missing for their events"
        if "label" in survey.spill.schema and not schema.labels:
            survey.reader.report.columns["label"] = "left out: the dataset has no labels"
        return cls(_filled(encoders, survey), schema.labels, schema.outcomes, schema.context)

    def describe(self, name: str) -> str:
        what = fitting.describe(self.encoders[name])
        if name == "play_time" and COMPLETION in self.outcomes:
            return "outcome, as its share of the duration"
        if name in self.outcomes or name in self.context:
            return f"{'outcome' if name in self.outcomes else 'context'}, {what}"
        return f"event feature, {what}; unused until a config names it"


def _feature_columns(survey: Survey, rules: Rules) -> list[str]:
    others = {*values.ROLES, *(label.name for label in rules.labels)} - {"action", *AMOUNTS}
    others |= {label.column for label in rules.labels if not label.test}
    return sorted(name for name in survey.spill.schema if name[0] != "@" and name not in others)


def _filled(encoders: dict[str, Encoder], survey: Survey) -> dict[str, Encoder]:
    """With every text of the log in its vocabulary."""
    builders = {
        name: VocabularyBuilder(encoder)
        for name, encoder in encoders.items()
        if isinstance(encoder, Vocabulary) and name in survey.spill.schema
    }
    for part in survey.parts(list(builders)) if builders else ():
        for name, builder in builders.items():
            builder.add(values.as_texts(part[name].unique()))
    return encoders | {name: builder.finish()[0] for name, builder in builders.items()}
