"""One layer's result, extended to the whole model."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hwspecs.interface import Chip
from hwspecs.support.errors import InputError, Refusal
from hwspecs.support.units import format_bytes
from kernels_ref.ir.formats import FORMATS
from kernels_ref.problems.workload import Workload, WorkloadLike, merge_fields
from perfsim._request.advice import with_advice
from perfsim._request.case import Case
from perfsim._request.models.layers import Cache, Layer
from perfsim._request.remarks import remarks

# What a run's arrays may have decided for all layers.
_COMMON = ("batch", "seq_q", "seq_kv", "dtype", "kv_dtype", "layout", "page_size", "shared_prefix", "kv_append")


def whole_model(
    case: Case, chip: Chip, shown: Workload, seconds: float, time: Callable[[WorkloadLike], float]
) -> tuple[dict[str, Any], list[str]]:
    """Totals over all layers, and what the user should know of them. The `shown` layer took `seconds`."""
    model, (number, chosen) = case.model, case.layer
    assert model is not None
    case = replace(case, own=merge_fields(case.own, {name: getattr(shown, name) for name in _COMMON}))
    total, refusals = _total_seconds(case, {shown.model_dump_json(): seconds}, time)
    stored = Counter[Layer]()
    for layer, count in Counter(model.attending.values()).items():
        stored[case.stored(layer)] += count

    def size(devices: int) -> int:
        return model.causal * sum(count * _layer_bytes(layer, shown, devices) for layer, count in stored.items())

    notes = [*refusals, *model.notes, *remarks(case, shown)]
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
        "total_us": None if refusals else total * 1e6,
        "kv_cache_bytes": size(case.settings.tp),
        "not_modelled": list(model.unmodelled),
    }
    return totals, notes


def _total_seconds(
    case: Case, known: dict[str, float], time: Callable[[WorkloadLike], float]
) -> tuple[float, list[str]]:
    """Layers that pose the same workload are timed once."""

    def seconds(fields: WorkloadLike) -> float:
        if (posed := case.kernel.pose(fields).workload.model_dump_json()) not in known:
            known[posed] = time(fields)
        return known[posed]

    total = 0.0
    refusals: dict[str, str] = {}
    numbers = {layer: number for number, layer in reversed(case.layers.items())}
    for layer, count in Counter(case.layers.values()).items():
        try:
            total += count * with_advice(case.changed(layer=numbers[layer]), seconds)
        except Refusal as refusal:
            refusals.setdefault(str(refusal), f"There is no total, as layer {numbers[layer]} is refused: {refusal}")
        except InputError as error:
            raise InputError(f"In layer {numbers[layer]} of the model: {error}") from None
    return total, list(refusals.values())


def _layer_bytes(layer: Layer, w: Workload, devices: int) -> int:
    """On one device. Only KV heads are divided: each device keeps a whole latent, and a whole indexer's cache."""
    caches = replace(layer, heads_kv=-(-layer.heads_kv // devices)).caches
    return sum(FORMATS[w.kv_dtype].bytes(_rows(cache, w), cache.elements) for cache in caches)


def _rows(cache: Cache, w: Workload) -> int:
    """Over all sequences. A shared prefix is stored once."""
    own = shared = 0
    prefix = w.shared_prefix // cache.ratio
    for keys, count in Counter(filter(None, w.keys_each)).items():
        first = max(0, keys - (cache.window or keys)) // cache.ratio
        own += count * (keys // cache.ratio - max(first, prefix))
        shared = max(shared, prefix - first)
    return own + shared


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
