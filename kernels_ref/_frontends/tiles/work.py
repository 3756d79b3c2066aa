"""What a plan returns: launches of work items, and how they are dealt to cores."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hwspecs.support.errors import Refusal
from kernels_ref.ir.errors import integer, slip
from kernels_ref.ir.formats import Array

MAX_ITEMS = 2**23

Body = Callable[..., object]


class Task:
    """A body with its arguments. It becomes a work item for each sequence and head that it is given to.

    Items with the same sequence, head and `team` may send to each other, and are told apart by `rank`.
    """

    __slots__ = ("arguments", "body", "rank", "team")

    def __init__(self, body: Body, /, *, rank: int = 0, team: int = 0, **arguments: Any) -> None:
        self.body, self.rank, self.team, self.arguments = body, rank, team, arguments

    @property
    def count(self) -> int:
        """The tasks that it stands for."""
        return 1

    def member(self, number: int) -> "Task":
        return self


class Series(Task):
    """A task for each of some `indices`. Where their views and blocks begin and end goes in even steps.

    Only the first and the last are made and recorded, so a plan may have a task for each of a million tokens.
    """

    __slots__ = ("_indices", "_make")

    def __init__(self, make: Callable[[int], Task], indices: range) -> None:
        self._make, self._indices, first = make, indices, make(indices[0])
        super().__init__(first.body, **first.arguments)

    @property
    def count(self) -> int:
        return len(self._indices)

    def member(self, number: int) -> Task:
        return self._make(self._indices[number])


def even_runs(*values: Array) -> list[range]:
    """Cut some indices into runs, over each of which all `values` go in even steps and stay on one side of 0."""
    steps, signs = np.diff(np.array(values)), np.array(values) > 0
    breaks = np.asarray(np.diff(signs).any(axis=0))
    breaks[1:] |= np.diff(steps).any(axis=0)
    edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), signs.shape[1]]
    return [range(start, stop) for start, stop in pairwise(edges) if start < stop]


@dataclass(frozen=True, eq=False)
class Items:
    """Work items in dispatch order. They queue for free cores, unless `on` gives each its core."""

    tasks: tuple[Task, ...]
    task: Array
    sequence: Array
    head: Array
    core: Array | None = None
    member: Array | None = None
    """Which task of its series each one is, if there are any series."""

    def __len__(self) -> int:
        return len(self.task)

    @property
    def members(self) -> Array:
        return np.zeros(len(self), np.int32) if self.member is None else self.member

    @staticmethod
    def grid(tasks: Sequence[Task], sequences: int | ArrayLike, heads: int | ArrayLike, order: str = "sht") -> "Items":
        """Every task on every sequence and head. `order` names those three axes, slowest first."""
        counts = np.array([getattr(task, "count", 1) for task in tasks], np.int64)
        axes = {"t": np.repeat(np.arange(len(tasks)), counts), "s": _indices(sequences), "h": _indices(heads)}
        if sorted(order) != sorted(axes):
            raise slip(f"order is '{order}', but should arrange the letters s, h and t.")
        shape = [len(axes[letter]) for letter in order]
        check_item_count(shape[0] * shape[1] * shape[2])
        picks = np.indices(shape, np.int32).reshape(3, -1)
        task, sequence, head = (axes[letter][picks[order.index(letter)]] for letter in "tsh")
        member = picks[order.index("t")] - (np.cumsum(counts) - counts)[task] if (counts > 1).any() else None
        return Items(tuple(tasks), task, sequence, head, member=member)

    @staticmethod
    def of(items: Iterable[tuple[Task, int, int]]) -> "Items":
        """Items from a list of (task, sequence, head)."""
        tasks: dict[Task, int] = {}
        rows = [(tasks.setdefault(task, len(tasks)), sequence, head) for task, sequence, head in items]
        return Items(tuple(tasks), *np.array(rows, np.int64).reshape(-1, 3).T)

    @staticmethod
    def join(parts: Iterable["Items"]) -> "Items":
        """One list after another."""
        filled = [part for part in parts if len(part)]
        if len(filled) < 2:
            return filled[0] if filled else Items.of([])
        check_item_count(sum(map(len, filled)))
        tasks: dict[Task, int] = {}
        renumbered = [np.array([tasks.setdefault(t, len(tasks)) for t in p.tasks])[p.task] for p in filled]
        cores = [part.core for part in filled if part.core is not None]
        if cores and len(cores) < len(filled):
            raise slip("some of these items have cores and others queue. Give cores to all or to none.")
        return Items(
            tuple(tasks),
            np.concatenate(renumbered),
            np.concatenate([part.sequence for part in filled]),
            np.concatenate([part.head for part in filled]),
            np.concatenate(cores) if cores else None,
            np.concatenate([part.members for part in filled]) if any(p.member is not None for p in filled) else None,
        )

    def take(self, indices: ArrayLike) -> "Items":
        """Some of the items, or all in another order."""
        at = np.asarray(indices)
        at = at if at.size else at.astype(int)
        core, member = (None if own is None else own[at] for own in (self.core, self.member))
        return Items(self.tasks, self.task[at], self.sequence[at], self.head[at], core, member)

    def on(self, cores: ArrayLike) -> "Items":
        """The same items, each fixed to a core. A core runs its own one at a time, in order."""
        core = np.asarray(cores, np.int64)
        if core.shape != self.task.shape:
            raise slip(f"{core.size} cores are given for {len(self)} items. Give one for each.")
        return replace(self, core=core)


class Buffer(NamedTuple):
    """`copies` tiles of one shape, set aside in the scratchpad before a launch."""

    rows: int
    width: int
    format: str
    copies: int = 1


@dataclass(frozen=True, eq=False)
class Launch:
    """Work items that run together. A launch starts when the one before it has ended."""

    name: str
    items: Items
    overlap: bool = False
    """Matrix and vector work overlap: a step costs the larger, plus a share of the rest."""
    cores: int | None = None
    """The cores that queued items may use; by default, all."""
    resident: int | None = None
    """The most items on a core at once; by default, as many as fit."""
    columns: int | None = None
    """The width of the grid that cores fill, row by row, on a chip with a NoC."""
    buffers: Mapping[str, Buffer] | None = None
    """Buffers fixed ahead. Without them, scratchpad use follows from the tiles' lifetimes."""
    chained: bool = False
    """It starts straight after the launch before, at no cost of its own."""
    generation: str = ""
    """Where this launch is another kernel's code: the name of that one's fitted constants."""
    cluster: int = 1
    """Queued items start this many at a time, each on its own core."""
    strands: float = math.inf
    """How far an item keeps its core's units busy by itself: at 1, one unit at a time, and at 0.5, half of one."""

    def __post_init__(self) -> None:
        counts = {name: getattr(self, name) for name in ("cores", "resident", "columns")}
        vars(self).update({name: integer(name, value) for name, value in counts.items() if value})
        vars(self).update(cluster=integer("cluster", self.cluster, 1))
        if not self.strands > 0:
            raise slip(f"strands is {self.strands}, but should be above 0.")
        if self.buffers is not None:
            vars(self).update(buffers={name: Buffer(*own) for name, own in self.buffers.items()})
        if self.cluster > 1 and (len(self.items) % self.cluster or self.items.core is not None):
            raise slip(f"clusters of {self.cluster} need queued items in a multiple of that, not {len(self.items)}.")


@dataclass(frozen=True, eq=False)
class Plan:
    """A kernel's answer to one workload on one chip."""

    launches: Sequence[Launch]
    config: Mapping[str, Any] = field(default_factory=dict)
    """What the plan chose for the config keys that were left to it."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Other decisions worth showing in the result."""
    generation: str = ""
    """The name under which a profile keeps this kernel's fitted constants; by default, the kernel's."""
    alternatives: Sequence[Mapping[str, Any]] = ()
    """Changes to the config that may be faster. A simulation plays each, and keeps the fastest."""
    notes: Sequence[str] = ()
    """Sentences for the user, such as that a key which they set had no effect."""
    runs_on: Sequence[str] = ()
    """The architectures of this plan's code, where those are not all of its kernel's."""
    what_if: bool = False
    """The real kernel cannot run this config on any chip. A note should say why."""


def check_item_count(count: int, limit: int = MAX_ITEMS, what: str = "work items") -> None:
    """Refuse a plan before it fills memory."""
    if count > limit:
        raise Refusal(
            f"This plan has {count:,} {what}; the limit is {limit:,}. Use larger tiles or fewer splits, or "
            "simulate part of the batch and scale the result."
        )


def _indices(given: int | ArrayLike) -> Array:
    return np.arange(given) if isinstance(given, int) else np.asarray(given, np.int64).reshape(-1)
