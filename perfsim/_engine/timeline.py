"""What each core did when."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple


class Span(NamedTuple):
    """`kind` is item, load, wait, stall, or a kind of unit. Times are in microseconds from the call's start."""

    core: int
    slot: int
    kind: str
    start_us: float
    end_us: float
    label: str


class Hop(NamedTuple):
    """A message from one core to another."""

    source: int
    target: int
    start_us: float
    end_us: float


class Full(Exception):
    """The timeline has all that it may hold, so the run need not go on."""


@dataclass
class Timeline:
    """The spans and messages of some cores. With `patience`, it ends the run after seeing that many spans."""

    cores: Collection[int]
    spans: list[Span] = field(default_factory=list)
    hops: list[Hop] = field(default_factory=list)
    most_spans: int = 200_000
    patience: float = math.inf
    _origin: float = 0.0
    _cycle: float = 0.0

    def begin(self, seconds: float, clock: float) -> None:
        """The next launch's cycle 0 is at this time."""
        self._origin, self._cycle = seconds * 1e6, 1e6 / clock

    def add(self, core: int, slot: int, kind: str, start: float, end: float, label: str = "") -> None:
        self.patience -= 1
        if self.patience < 0 or len(self.spans) >= self.most_spans:
            raise Full
        if end > start and core in self.cores:
            self.spans.append(Span(core, slot, kind, self._at(start), self._at(end), label))

    def message(self, source: int, target: int, start: float, end: float) -> None:
        if source in self.cores and target in self.cores and len(self.hops) < self.most_spans:
            self.hops.append(Hop(source, target, self._at(start), self._at(end)))

    def _at(self, cycle: float) -> float:
        return self._origin + cycle * self._cycle
