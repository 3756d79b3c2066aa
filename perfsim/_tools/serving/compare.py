"""For a model and a load, each chip's best kernel."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from hwspecs.interface import Chip, ChipLike, chip_names, load_chip
from hwspecs.support.errors import InputError, Refusal, shown
from hwspecs.support.files import FilePath
from hwspecs.support.ledger import one_command
from kernels_ref.interface import KernelLike, load_kernel
from kernels_ref.problems.workload import WorkloadLike, given_fields
from perfsim._model.compiling import prefer_compiled
from perfsim._pipeline import Progress
from perfsim._profiles.profile import ProfileLike, load_profile, sendable
from perfsim._request.case import WEIGHTS, read_case
from perfsim._tools.explore.caveats import Caveats
from perfsim._tools.explore.grid import Grid, Point, Vary, listed
from perfsim._tools.explore.rows import plain
from perfsim._tools.serving.candidates import STAND_IN, Attempt, attempt_each, vendor_kernels, written_for
from perfsim._tools.serving.comparison import Comparison, Entry
from perfsim._tools.workers import Crew

MAX_LOADS = 200
_MOST_VARIED = 2
_STANDS_IN = (
    f"No vendor's kernel that perfsim has takes this call on this chip. The portable {STAND_IN} stands in, so someone "
    "would have to write it."
)


@one_command()
def compare(
    model: FilePath | None = None,
    workload: WorkloadLike = None,
    hardware: ChipLike | Sequence[ChipLike] | None = None,
    *,
    kernels: KernelLike | Sequence[KernelLike] | None = None,
    price: Mapping[str, float | str] | None = None,
    vary: Vary | None = None,
    tune: bool = False,
    jobs: int | None = None,
    profile: ProfileLike = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Comparison:
    """Each chip's best kernel that really runs there, fastest first, and whether the model fits.

    It times attention only. `hardware` and `kernels` narrow the choice. `price` gives dollars an hour for one of each
    chip, and `vary` repeats the comparison at other loads. `settings` are workload fields, or `tp`, `params` and the
    other settings of `simulate`.
    """
    fields = given_fields(workload) | given_fields(settings | {"model": model})
    if "model" not in fields:
        raise InputError("compare needs a model. Give --model, with a name from `perfsim models` or a config.json.")
    tried = vendor_kernels() if kernels is None else [load_kernel(own) for own in listed("kernels", kernels)]
    grid = Grid([*tried, STAND_IN], chip_names() if hardware is None else hardware, fields, None, vary)
    loads, prices = _loads(grid), _prices(price or {}, grid.chips)
    names, flash = {own: name for name, own in grid.kernels.items()}, load_kernel(STAND_IN)
    weights = read_case(flash, fields).weights
    places = [(load, chip) for load in loads for chip in grid.chips]

    def point(place: int, kernel: str) -> Point:
        return grid.point({"kernel": kernel, "hardware": places[place][1], **places[place][0]})

    for place in range(0, len(places), len(grid.chips)):  # a mistake in the load is an error, not a list of refusals
        flash.pose(read_case(flash, point(place, STAND_IN).workload).fields())

    tasks = [[point(n, names[k]) for k in written_for(tried, grid.chips[chip])] for n, (_, chip) in enumerate(places)]
    stand_ins = [point(n, STAND_IN) if kernels is None else None for n in range(len(places))]
    if len(places) > 1:
        prefer_compiled()
    with Crew(jobs) as crew:
        work = partial(attempt_each, sendable(profile), tune)
        attempts = crew.in_order(work, list(zip(tasks, stand_ins, strict=True)), progress)

    widest = max(filter(None, (own.lent_error_pct for own in load_profile(profile).chips.values())), default=0)
    found = Comparison(weights=weights, unknown_error_pct=widest)
    for load in loads:
        entries = []
        for (at, name), own in zip(places, attempts, strict=True):
            if at is load and any(each.result for each in own):
                entry = _entry(own, grid.chips[name], prices.get(name), stands_in=kernels is None)
                entries.append({"schema": 1, "hardware": name, "at": {k: plain(v) for k, v in load.items()}} | entry)
            elif at is load:
                why = own[-1].refusal if own else "None of these kernels is written for it."
                found.left_out.append(f"{name} is left out{found.where(load)}: {why}")
        found += _ranked(entries, widest)
    if not found:
        raise Refusal(f"No kernel runs this on any of the chips. {found.left_out[0]}")
    return found


def _loads(grid: Grid) -> list[dict[str, Any]]:
    """Each combination of the varied values."""
    varied = [key for key in grid.axes if key not in ("kernel", "hardware")]
    for key in (key for key in varied if grid.kinds[key] != "workload" or key in ("model", *WEIGHTS)):
        raise InputError(f"compare varies the load, such as batch, seq_kv or tp, and not {key}. Use sweep for that.")
    if len(varied) > _MOST_VARIED or math.prod(len(grid.axes[key]) for key in varied) > MAX_LOADS:
        raise InputError(f"compare varies at most {_MOST_VARIED} keys, over {MAX_LOADS} loads in all. Vary less.")
    loads: list[dict[str, Any]] = [{}]
    for key in varied:
        loads = [load | {key: value} for load in loads for value in grid.axes[key]]
    return loads


def _prices(given: Mapping[str, float | str], chips: Mapping[str, Chip]) -> dict[str, float]:
    prices = {}
    for chip, text in given.items():
        if (name := chip if chip in chips else load_chip(chip).name) not in chips:
            raise InputError(f"There is a price for {name}, which is not compared. Add it to --hw, or drop its price.")
        try:
            prices[name] = float(str(text).strip().removeprefix("$"))
        except ValueError:
            prices[name] = math.nan
        if not 0 < prices[name] < math.inf:
            raise InputError(f"The price of {name} is {shown(text)}, but should be dollars an hour, such as 2.50.")
    return prices


def _entry(attempts: list[Attempt], chip: Chip, price: float | None, stands_in: bool) -> Entry:
    best = min((own for own in attempts if own.result), key=lambda own: own.order)
    result = best.result
    assert result and result.model
    totals, stands_in = result.model, stands_in and best.kernel == STAND_IN
    # Memory has columns of its own here.
    notes = [note for note in result.notes if not note.startswith(("Warning: the KV cache", "Warning: this call's"))]
    tokens = round(result.tokens_per_s * result.time_us / 1e6)
    hours = totals["tp"] * totals["total_us"] / 3.6e9
    return {
        "kernel": best.kernel,
        "stand_in": stands_in,
        "time_us": totals["layer_us"],
        "total_us": totals["total_us"],
        "bound": result.bound,
        **Caveats.of_result(result)._replace(notes=[_STANDS_IN] * stands_in + notes)._asdict(),
        **_memory(totals, result.workload["batch"], chip),
        "price": price,
        "dollars_per_million_tokens": 1e6 * price * hours / tokens if price and tokens else None,
        "model": totals["name"],
        "tp": totals["tp"],
        "mla_form": best.mla_form,
        "workload": result.workload,
        "config": result.config,
        "others": [
            {"kernel": own.kernel, "time_us": _layer_us(own), "error": own.refusal or None}
            for own in attempts
            if own is not best
        ],
    }


def _layer_us(own: Attempt) -> float | None:
    return own.result.model["layer_us"] if own.result and own.result.model else None


def _memory(totals: Mapping[str, Any], batch: int, chip: Chip) -> Entry:
    """On one device. The largest batch has sequences as long as these, on average, and shares their prefix."""
    share, own = totals["weights_bytes"], totals["kv_cache_bytes"] - totals["shared_cache_bytes"]
    room = int(chip.dram.capacity) - (share or 0) - totals["shared_cache_bytes"]
    return {
        "fits": own <= room,
        "max_batch": max(0, room * batch // own) if own else None if room >= 0 else 0,
        "weights_bytes": share,
        "kv_cache_bytes": totals["kv_cache_bytes"],
        "memory_bytes": int(chip.dram.capacity),
    }


def _ranked(entries: list[Entry], unknown_error_pct: float) -> list[Entry]:
    """Fastest first, each with the chips whose error bars overlap its own."""

    def error(entry: Entry) -> float:
        percent = unknown_error_pct if entry["typical_error_pct"] is None else entry["typical_error_pct"]
        return float(entry["time_us"] * percent / 100)

    def close(one: Entry, other: Entry) -> bool:
        return other is not one and abs(one["time_us"] - other["time_us"]) <= error(one) + error(other)

    entries = sorted(entries, key=lambda entry: entry["time_us"])
    return [own | {"too_close_to": [other["hardware"] for other in entries if close(own, other)]} for own in entries]
