"""One layer's result, extended to the whole model."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from hwspecs.interface import Chip
from hwspecs.support.errors import InputError, Refusal
from hwspecs.support.units import format_bytes
from kernels_ref.interface import Kernel, load_kernel
from kernels_ref.ir.formats import FORMATS, Format
from kernels_ref.problems.attention import Attention
from kernels_ref.problems.workload import Workload, WorkloadLike, merge_fields
from perfsim._request.advice import with_advice
from perfsim._request.case import Case
from perfsim._request.forms import INDEXER, SELECTION
from perfsim._request.indexing import indexing
from perfsim._request.models.layers import Cache, Layer
from perfsim._request.remarks import model_notes, remarks, unmodelled

# What a run's arrays may have decided for all layers.
_COMMON = ("batch", "seq_q", "seq_kv", "dtype", "kv_dtype", "layout", "page_size", "shared_prefix", "kv_append")

Row = dict[str, Any]
# Gives the `time_us`, `basis` and `what_if` of a kernel on a workload. With no config, it is the user's own.
Timer = Callable[[Kernel, WorkloadLike, Row | None], Row]
_Rows = Callable[[Cache, Workload], int]


def whole_model(case: Case, chip: Chip, shown: Workload, timing: Row, time: Timer) -> tuple[dict[str, Any], list[str]]:
    """Totals over all layers, and what the user should know of them. `timing` is that of the `shown` call."""
    model, (number, chosen) = case.model, case.layer
    assert model is not None
    case = replace(case, own=merge_fields(case.own, {name: getattr(shown, name) for name in _COMMON}))
    stages = _Stages(case, shown, timing, time)
    total, refusals = _total_us(case, stages)
    try:
        shown_stages = stages(chosen, shown)
    except Refusal:  # the notes say why
        shown_stages = []
    stored = Counter[Layer]()
    for layer, count in Counter(model.attending.values()).items():
        stored[case.stored(layer)] += count

    format_of = cache(partial(_format, case, shown))

    def size(devices: int, rows: _Rows = _rows) -> int:
        each = (count * _layer_bytes(layer, shown, devices, format_of, rows) for layer, count in stored.items())
        return model.causal * sum(each)

    notes = [*refusals, *model_notes(case), *remarks(case, shown)]
    if foreign := [row["kernel"] for row in shown_stages[:-1] if row["what_if"]]:
        notes.append(
            f"The layer's {' and '.join(foreign)} would not really run on {chip.name}: that time is a what-if."
        )
    if size(case.settings.tp) > chip.dram.capacity:
        notes.append(_too_large(case, chip, size))
    totals = {
        "name": model.name,
        "tp": case.settings.tp,
        "layer": number,
        "layer_kind": case.stored(chosen).kind,
        "layers": len(model.layers),
        "attention_layers": stored.total(),
        "windowed_layers": sum(count for layer, count in stored.items() if layer.window),
        "cache_layers": model.causal * sum(count for layer, count in stored.items() if layer.cache_owner is None),
        "layer_stages": shown_stages,
        "layer_us": sum(row["time_us"] for row in shown_stages) if shown_stages else None,
        "total_us": None if refusals else total,
        "kv_cache_bytes": size(case.settings.tp),
        "shared_cache_bytes": size(case.settings.tp, _shared_rows),
        "weights_bytes": -(-weights.bytes // case.settings.tp) if (weights := case.weights) else None,
        "not_modelled": unmodelled(case),
    }
    return totals, notes


def _total_us(case: Case, stages: Callable[[Layer, WorkloadLike], list[Row]]) -> tuple[float, list[str]]:
    total = 0.0
    refusals: dict[str, str] = {}
    numbers = {layer: number for number, layer in reversed(case.layers.items())}
    for layer, count in Counter(case.layers.values()).items():
        try:
            rows = with_advice(case.changed(layer=numbers[layer]), partial(stages, layer))
            total += count * sum(row["time_us"] for row in rows)
        except Refusal as refusal:
            refusals.setdefault(str(refusal), f"There is no total, as layer {numbers[layer]} is refused: {refusal}")
        except InputError as error:
            raise InputError(f"In layer {numbers[layer]} of the model: {error}") from None
    return total, list(refusals.values())


class _Stages:
    """Times a layer's calls. Those that pose the same workload are timed once."""

    def __init__(self, case: Case, shown: Workload, timing: Row, time: Timer) -> None:
        self._case, self._time = case, time
        self._known = {(case.kernel.name, shown.model_dump_json()): timing}

    def __call__(self, layer: Layer, fields: WorkloadLike) -> list[Row]:
        kernel, form = self._case.kernel, self._case.form
        posed = kernel.pose(fields).workload
        before = indexing(self._case.adjusted(layer), posed) if "top_k" in self._case.carried(layer) else []
        rows = [self._row(own.name, load_kernel(own.kernel), own.workload, own.config) for own in before]
        return [*rows, self._row({INDEXER: "logits", SELECTION: "top-k"}.get(form, "attention"), kernel, fields, None)]

    def _row(self, name: str, kernel: Kernel, fields: WorkloadLike, config: Row | None) -> Row:
        if (key := (kernel.name, kernel.pose(fields).workload.model_dump_json())) not in self._known:
            self._known[key] = self._time(kernel, fields, config)
        return {"name": name, "kernel": kernel.name} | self._known[key]


def _layer_bytes(layer: Layer, w: Workload, devices: int, format_of: Callable[[Cache], Format], rows: _Rows) -> int:
    """On one device. Only KV heads are divided: each device keeps a whole latent, and a whole indexer's cache."""
    caches = replace(layer, heads_kv=-(-layer.heads_kv // devices)).caches
    each = ((own, format_of(own)) for own in caches)
    return sum(
        rows(own, w) * (format.bytes(1, own.elements) + format.row_bytes * (own.parts - 1)) for own, format in each
    )


def _format(case: Case, shown: Workload, kept: Cache) -> Format:
    """A kernel may store a latent in a way of its own. The selection reads scores, which say nothing of the cache."""
    problem = case.kernel.pose(shown)
    if isinstance(problem, Attention) and shown.latent and kept.elements == shown.head_dim:
        return FORMATS[problem.cache_format]
    return FORMATS["bf16" if case.form is SELECTION else shown.kv_dtype]


def _rows(kept: Cache, w: Workload) -> int:
    """Over all sequences. A shared prefix is stored once."""
    prefix, lengths = w.shared_prefix // kept.ratio, Counter(filter(None, w.keys_each))
    own = (count * (keys // kept.ratio - max(_first_row(kept, keys), prefix)) for keys, count in lengths.items())
    return sum(own) + _shared_rows(kept, w)


def _shared_rows(kept: Cache, w: Workload) -> int:
    """Those of the shared prefix that some sequence still sees."""
    return max([0, *(w.shared_prefix // kept.ratio - _first_row(kept, keys) for keys in set(w.keys_each) if keys)])


def _first_row(kept: Cache, keys: int) -> int:
    return max(0, keys - (kept.window or keys)) // kept.ratio


def _too_large(case: Case, chip: Chip, size: Callable[[int], int]) -> str:
    now, capacity = size(case.settings.tp), chip.dram.capacity
    sizes = {count: size(count) for count in case.device_counts() if count >= case.settings.tp}
    if enough := [count for count, own in sizes.items() if own <= capacity]:
        devices = f", or raise --tp to {enough[0]}."
    elif min(sizes.values()) < now:
        devices = f". More devices alone are not enough: each would still keep {format_bytes(min(sizes.values()))}."
    else:
        devices = ". More devices do not help, as each would keep all of this."
    return (
        f"Warning: the KV cache takes {format_bytes(now)}, which exceeds the {format_bytes(capacity)} of memory on "
        f"{chip.name}. Lower the batch or length{devices}"
    )
