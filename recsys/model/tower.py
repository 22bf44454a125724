"""What a tower is, and how a config names one."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from recsys.config import Config, Part, Settings, check_part
from recsys.config.towers import WindowConfig as WindowConfig
from recsys.data.inputs import Inputs
from recsys.data.sources import Recent, Source
from recsys.data.store import Schema
from recsys.errors import UserError
from recsys.model import towers
from recsys.model.context import Context, History

Deferred = Tensor | Callable[[], Tensor]


@dataclass(frozen=True)
class Shapes:
    """What a tower may know of its surroundings when it is built."""

    item: int  # D
    time: int  # E
    user: int  # may be 0
    profile: int  # may be 0
    max_length: int
    inputs: Inputs
    schema: Schema

    def recent(self, length: int | None = None) -> Recent:
        """The last `length` events, or by default all that `history.max_length` allows."""
        if length is None or length >= self.max_length:
            return Recent("lifelong", self.max_length)
        return Recent("short", length)


class Attention:
    """What a tower weighed. Few callers ask, so either tensor may be given as a function."""

    def __init__(self, history: History, positions: Deferred, weights: Deferred) -> None:
        self.history, self._positions, self._weights = history, positions, weights

    @cached_property
    def positions(self) -> Tensor:
        """[R, K]"""
        return self._positions() if callable(self._positions) else self._positions

    @cached_property
    def weights(self) -> Tensor:
        """[R, H, K], zero at padding."""
        return self._weights() if callable(self._weights) else self._weights


@dataclass(frozen=True)
class Interest:
    vector: Tensor  # [R, tower.width]; zero where nothing was found
    found: Tensor  # [R] how many events it rests on
    pooled: Tensor  # [R, D] its form in the items' space, for crossing with the candidate
    losses: Mapping[str, Tensor] = field(default_factory=dict)  # name -> [R], in training only
    attention: Attention | None = None
    notes: Mapping[str, Tensor] = field(default_factory=dict)  # name -> [R] or [R, n], to explain


class Tower(nn.Module):
    """Built as `Tower(config, shapes)`. A row's interest must not depend on the other rows."""

    Config: ClassVar[Any] = Settings
    sees_candidate: bool = True  # if so, it cannot serve a next-item head
    loss_names: tuple[str, ...] = ()
    pretrain_epochs: float = 0.0
    sources: tuple[Source, ...] = ()
    searched: Source | None = None  # what its search chooses from, if it has one
    width: int

    def forward(self, context: Context) -> Interest:
        raise NotImplementedError

    def opened(self, history: History) -> Interest:
        """The interest if the search kept all of `searched`: what a search is judged against."""
        raise NotImplementedError


class Fusion(nn.Module):
    """Built as `Fusion(config, shapes, towers)`. Its interest replaces those that it `joins`."""

    Config: ClassVar[Any] = Settings
    sees_candidate: bool = True  # if so, it cannot serve a next-item head
    loss_names: tuple[str, ...] = ()
    sources: tuple[Source, ...] = ()
    joins: tuple[str, ...]
    width: int

    def forward(self, context: Context, interests: Mapping[str, Interest]) -> Interest:
        raise NotImplementedError


T = TypeVar("T", Tower, Fusion)


def build(base: type[T], part: Part, place: str, run: Config, *arguments: Any) -> T:
    """`type: sim-soft` is the class in `towers/sim_soft.py`; `type: a.b:C` is a user's own."""
    module_name, own, class_name = part.type.partition(":")
    if not own:
        module_name = f"{towers.__name__}.{part.type.replace('-', '_')}"
    try:
        members = vars(importlib.import_module(module_name))
    except (ImportError, ValueError, TypeError) as error:
        raise UserError(f"{place}.type: cannot import '{module_name}': {error}") from None
    for name, kind in members.items():
        is_part = isinstance(kind, type) and issubclass(kind, base)
        if is_part and (name == class_name if own else kind.__module__ == module_name):
            config = check_part(kind.Config, part, place, run)
            try:
                return kind(config, *arguments)
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
    raise UserError(f"{place}.type: '{part.type}' is not a {base.__name__.lower()}")
