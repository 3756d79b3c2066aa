"""One step of a server, whose batch mixes decodes and chunks of prefill."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hwspecs.interface import ChipLike
from hwspecs.support.errors import InputError, Refusal
from hwspecs.support.ledger import one_command
from kernels_ref.interface import ConfigLike, KernelLike, Unragged, guarding, load_kernel
from kernels_ref.problems.workload import MAX_BATCH, RELATIVE_LENGTHS, WorkloadLike, given_fields, parse_length
from perfsim._model.compiling import prefer_compiled
from perfsim._pipeline import Progress
from perfsim._profiles.profile import Profile, ProfileLike, sendable
from perfsim._request.case import read_case
from perfsim._request.remarks import served_form
from perfsim._results.display import Table, format_time, printable
from perfsim._tools.explore.caveats import Caveats, in_kinds, label
from perfsim._tools.explore.grid import Grid, Point
from perfsim._tools.explore.rows import paragraphs
from perfsim._tools.serving.candidates import written_for
from perfsim._tools.serving.comparison import ONLY_ATTENTION
from perfsim._tools.serving.requests import Request, Requests, source_of
from perfsim._tools.workers import Crew

MAX_DRAWS = 10_000
MAX_REQUESTS = 2_000_000


class _Call(NamedTuple):
    kernel: str
    layer_us: float
    total_us: float
    caveats: Caveats


class Step(dict[str, Any]):
    """The times of a step's attention over many draws, as the JSON of `perfsim step`. Keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def table(self) -> Table:
        rows = [
            [title, *(format_time(self[f"{prefix}{name}_us"]) for name in ("median", "p99"))]
            for title, prefix in (("all layers", ""), ("a layer", "layer_"))[self.model is None :]
        ]
        return Table(rows, ["", "median", "99th percentile"])

    def verdict(self) -> str:
        of = f" of {self.model}" * bool(self.model)
        return f"A step{of} with {self.batch:,} requests, {self.kernel} on {self.hardware}, over {self.draws:,} draws"

    def summary(self) -> str:
        ways = "; ".join(f"{way} in {count:,} draws" for way, count in self.calls.items())
        error = "" if self.typical_error_pct is None else f", with a typical error of {self.typical_error_pct:.0f}%"
        return "\n".join(
            [
                f"On average: {self.mean_decodes:,.1f} decodes, and {self.mean_prefill_tokens:,.0f} tokens of prefill.",
                f"A layer's calls: {ways}.",
                f"Basis: {self.basis}{', what-if' * self.what_if}{error}.",
                ONLY_ATTENTION,
                *self.notes,
            ]
        )

    def __repr__(self) -> str:
        return f"{printable(self.verdict())}\n\n{self.table().text()}\n\n{printable(self.summary())}"

    def _repr_html_(self) -> str:
        return paragraphs(self.verdict()) + self.table().html() + paragraphs(self.summary())


@one_command()
def step(
    kernel: KernelLike,
    hardware: ChipLike | None = None,
    workload: WorkloadLike = None,
    config: ConfigLike = None,
    *,
    requests: Requests | None = None,
    lengths: str | None = None,
    prefill_tokens: int | str = 0,
    partner: KernelLike | None = None,
    draws: int = 100,
    seed: int = 0,
    jobs: int | None = None,
    profile: ProfileLike = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Step:
    """Time the attention of `draws` steps, each of `batch` requests drawn from `requests` or from `lengths`.

    `partner` is the kernel for the decodes or the prefills that `kernel` does not take. `settings` are workload
    fields such as `batch`, or `model`, `tp` and the other settings of `simulate`.
    """
    found, source = load_kernel(kernel), source_of(requests, lengths, prefill_tokens)
    fields = given_fields(workload) | given_fields(settings)
    batch = _batch(fields, draws, seed)
    model = read_case(found, fields).model
    fields = {"causal": model.causal if model else True} | {k: v for k, v in fields.items() if k != "batch"}
    found.configure(config)

    def point(own: KernelLike, given: ConfigLike = None) -> Point:
        grid = Grid(own, hardware or found.home, fields, given, None)
        return grid.point(grid.labels()[0])

    first, usual = point(found, config), [load_kernel(name) for name in found.partners]
    points = [first, *map(point, [partner] if partner else written_for(usual, first.chip) or usual)]
    random = np.random.default_rng(seed)
    drawn = [tuple(source.draw(random, batch)) for _ in range(draws)]
    distinct = list(dict.fromkeys(drawn))
    if len(distinct) > 1:
        prefer_compiled()
    with Crew(jobs) as crew:
        timed = crew.in_order(partial(_timed, points, sendable(profile)), distinct, progress)
    steps = list(map(dict(zip(distinct, timed, strict=True)).__getitem__, drawn))

    runs = [call.caveats for calls in timed for call in calls]
    errors = [run.typical_error_pct for run in runs]
    answer = {"schema": 1, "kernel": found.name, "hardware": points[0].base.name, "model": model and model.name}
    answer |= {"batch": batch, "draws": draws, "seed": seed}
    for prefix, name in (("", "total_us"), ("layer_", "layer_us")):
        times = [sum(getattr(call, name) for call in calls) for calls in steps]
        answer |= {f"{prefix}median_us": float(np.median(times)), f"{prefix}p99_us": float(np.percentile(times, 99))}
        answer[f"{prefix}times_us"] = times
    return Step(
        answer,
        mean_decodes=sum(q == 1 for own in drawn for q, _ in own) / draws,
        mean_prefill_tokens=sum(q for own in drawn for q, _ in own if q > 1) / draws,
        calls=dict(Counter(map(_way, steps)).most_common()),
        basis=label(run._replace(what_if=False) for run in runs),
        typical_error_pct=None if None in errors else max(filter(None, errors), default=0),
        what_if=any(run.what_if for run in runs),
        notes=in_kinds(note for run in runs for note in run.notes),
    )


def _batch(fields: dict[str, Any], draws: int, seed: int) -> int:
    for name in (name for name in ("seq_q", "seq_kv", *RELATIVE_LENGTHS) if name in fields):
        raise InputError(
            f"{name} is given, but a step draws its lengths. Leave it out, and use --lengths or --requests."
        )
    if "batch" not in fields:
        raise InputError("A step needs its number of requests. Give --batch.")
    if not 1 <= (batch := parse_length(fields["batch"])) <= MAX_BATCH:
        raise InputError(f"batch is {batch:,}, but should be 1 to {MAX_BATCH:,}.")
    if not 1 <= draws <= (most := min(MAX_DRAWS, MAX_REQUESTS // batch)):
        raise InputError(f"draws is {draws:,}, but with a batch of {batch:,} it should be 1 to {most:,}. Set --draws.")
    if seed < 0:
        raise InputError(f"seed is {seed}, but should be 0 or more.")
    return batch


def _way(calls: Sequence[_Call]) -> str:
    """Such as "tt-decode + several of tt-prefill"."""
    counts = Counter(call.kernel for call in calls)
    return " + ".join(("", "two of ", "several of ")[min(count, 3) - 1] + name for name, count in counts.items())


def _timed(points: Sequence[Point], profile: Profile | str | None, requests: Sequence[Request]) -> list[_Call]:
    """As few calls as the kernels take: one, or one for each phase, or else one for each shape of a phase."""
    phases = [own for wanted in (False, True) if (own := [r for r in requests if (r[0] > 1) == wanted])]
    if len(phases) > 1:
        try:
            return [_call(points[0], profile, requests)]
        except Refusal:
            return [call for phase in phases for call in _timed(points, profile, phase)]
    shapes = [[shape] * count for shape, count in Counter(requests).items()]
    refusals = []
    for groups in ([requests], shapes):
        for point in points:
            try:
                return [_call(point, profile, group) for group in groups]
            except Refusal as refusal:
                refusals.append(refusal)
    phase = "prefills" if requests[0][0] > 1 else "decodes"
    raise Refusal(f"The step's {phase} cannot run: {refusals[len(points)]} To give them another kernel, use --partner.")


def _call(point: Point, profile: Profile | str | None, requests: Sequence[Request]) -> _Call:
    kernel, (queries, keys) = point.kernel(), zip(*requests, strict=True)
    fields = point.workload | {"batch": len(keys), "seq_q": _lengths(queries), "seq_kv": _lengths(keys)}
    with guarding(kernel):
        point = replace(point, workload={"mla_form": served_form(read_case(kernel, fields))} | fields)
        if len(set(requests)) > 1 and (notes := [note for note in point.plan().notes if isinstance(note, Unragged)]):
            raise Refusal(notes[0])
        result = point.simulate(profile)
    totals = result.model or {"layer_us": result.time_us, "total_us": result.time_us}
    if totals["total_us"] is None:
        raise Refusal(next(note for note in result.notes if note.startswith("There is no total")))
    return _Call(kernel.name, totals["layer_us"], totals["total_us"], Caveats.of_result(result))


def _lengths(each: tuple[int, ...]) -> int | tuple[int, ...]:
    return each[0] if len(set(each)) == 1 else each
