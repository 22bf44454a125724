"""Which labels a log has."""

from recsys.data.codec.rules import Label, Rules
from recsys.data.codec.times import Clock
from recsys.data.codec.values import ROLES
from recsys.data.dataset import Dataset
from recsys.data.ingest.options import Options
from recsys.errors import UserError, suggest


def rules_for(options: Options, held: Dataset | None, columns: list[str]) -> Rules:
    """A `label` column is the main label, and rules add further ones; without it, the first is."""
    if held:
        return Rules(clock=options.clock(held.meta.rules.clock), labels=held.meta.rules.labels)
    labels = [
        label
        if label.column in columns
        else label.model_copy(update={"column": options.role_of(label.column)})
        for label in map(Label.parse, options.labels)
    ]
    labels.sort(key=lambda label: (label.name != "label", label.column != "label"))
    if "label" in columns and all(label.column != "label" for label in labels):
        labels.insert(0, Label(name="label", column="label"))
    labels[:1] = [label.model_copy(update={"name": "label"}) for label in labels[:1]]
    reserved = {*ROLES, "score"}  # predictions have a column of that name
    taken = {*reserved, *columns} - {"label"}
    for label in labels:
        if label.column not in columns:
            hint = suggest(label.column, columns)
            raise UserError(f"--label {str(label)!r}: the events have no such column; {hint}")
        is_own_column = label.name == label.column and label.name not in reserved
        if (label.name in taken and not is_own_column) or sum(
            x.name == label.name for x in labels
        ) > 1:
            raise UserError(f"--label {str(label)!r}: the name {label.name!r} is already in use")
    return Rules(clock=options.clock(Clock()), labels=tuple(labels))
