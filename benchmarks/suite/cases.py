"""What is measured: logs, and presets set up on them."""

from dataclasses import dataclass, fields, replace
from typing import Any

from recsys import config

CANDIDATES = 500
PEERS = {
    "sim-soft": "SIM",
    "twin": "TWIN",
    "din": "DIN",
    "dien": "DIEN",
    "eta": "ETA",
    "sdim": "SDIM",
}
_SMOKE_HISTORY = 120


def _brief(subject: Any) -> str:
    """Its fields that are not at their defaults: the name that its results go by."""
    values = ((field, getattr(subject, field.name)) for field in fields(subject))
    return f"({', '.join(f'{f.name}={value}' for f, value in values if value != f.default)})"


@dataclass(frozen=True)
class Log:
    """A generated log. Its newest labelled rows are the test rows."""

    users: int
    events: int  # of each user, or their mean where lengths are long-tailed
    items: int = 1_000_000
    equal: bool = False
    unlabelled: int = 0  # a user's first events, which are history only
    bare: bool = False  # whether it keeps only the columns that FuxiCTR can use too
    test_rows: int = 10_000
    valid_rows: int = 2_000
    seed: int = 0

    def __repr__(self) -> str:
        return _brief(self)

    def shrunk(self) -> "Log":
        unlabelled = min(self.unlabelled, _SMOKE_HISTORY)
        return replace(
            self,
            users=min(self.users, 24),
            events=unlabelled + 150,
            items=min(self.items, 2_000),
            unlabelled=unlabelled,
            test_rows=100,
            valid_rows=100,
        )


def full_windows(history: int, users: int, rows: int, **more: int) -> Log:
    """Each user has `rows` labelled rows, every one with at least `history` events behind it."""
    return Log(users, history + rows, equal=True, unlabelled=history, bare=True, **more)


FULL = full_windows(10_000, users=256, rows=2_000)
LIFELONG = full_windows(1_000_000, users=4, rows=10_000, test_rows=1_000)
GIVEN = "--data"  # in place of a Log: the folder that this option names


@dataclass(frozen=True)
class Case:
    preset: str
    log: Log | str = FULL
    history: int = 0  # by default, the preset's own
    settings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        """So that a preset at its own length is one case, however it is written."""
        if not self.history:
            object.__setattr__(self, "history", config.load(self.preset).history.max_length)

    def __repr__(self) -> str:
        return _brief(self)

    @property
    def name(self) -> str:
        return f"`{' '.join([self.preset, *self.settings])}`"

    @property
    def overrides(self) -> list[str]:
        return [f"history.max_length={self.history}", *self.settings]

    def shrunk(self) -> "Case":
        return replace(self, history=min(self.history, _SMOKE_HISTORY))


@dataclass(frozen=True)
class Peer:
    """One of FuxiCTR's models. `options` are peer_fuxictr.py's."""

    model: str
    history: int
    log: Log | str = FULL
    options: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return _brief(self)

    @classmethod
    def of(cls, case: Case) -> "Peer":
        return cls(PEERS[case.preset], case.history, case.log)

    def shrunk(self) -> "Peer":
        return replace(self, history=min(self.history, _SMOKE_HISTORY))
