"""One layer's result, extended to the whole model."""

from collections.abc import Callable
from typing import Any

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from hwspecs.support.units import format_bytes
from kernels_ref.ir.formats import FORMATS
from kernels_ref.problems.attention import Attention
from kernels_ref.problems.problem import Problem
from kernels_ref.problems.workload import Workload, WorkloadLike, merge_fields
from perfsim._request.case import Case


def whole_model(
    case: Case, chip: Chip, shown: Workload, seconds: float, time: Callable[[WorkloadLike], float]
) -> tuple[dict[str, Any], list[str]]:
    """Totals over all layers, and what the user should know of them. The `shown` layer took `seconds`."""
    model, (number, chosen), layers = case.model, case.layer, case.layers()
    assert model is not None
    lengths = {"batch": shown.batch, "seq_q": shown.seq_q, "seq_kv": shown.seq_kv}
    total, stored, refusals = 0.0, 0, []
    for layer, count in layers.items():
        try:
            fields = merge_fields(case.fields(layer), lengths)
            stored += count * _cache_bytes(case.kernel.pose(fields)) * model.causal
            total += count * (seconds if layer == chosen else time(fields))
        except Refusal as refusal:
            refusals.append(f"There is no total, as layer {model.layers.index(layer)} is refused: {refusal}")
    notes = [*refusals, *(f"Of {model.name}, {what}." for what in model.unmodelled)]
    if model.causal and not shown.causal and max(shown.queries) > 1:
        notes.append(f"{model.name} is causal, but this run is not. Add --causal to mask it.")
    if stored > chip.dram.capacity:
        notes.append(
            f"Warning: the KV cache takes {format_bytes(stored)}, which exceeds the "
            f"{format_bytes(chip.dram.capacity)} of memory on {chip.name}. Lower the batch or length, or raise --tp."
        )
    totals = {
        "name": model.name,
        "tp": case.settings.tp,
        "layer": number,
        "layer_kind": "full attention" if chosen.window is None else f"window of {chosen.window}",
        "layers": len(model.layers),
        "attention_layers": layers.total(),
        "windowed_layers": sum(count for layer, count in layers.items() if layer.window),
        "total_us": None if refusals else total * 1e6,
        "kv_cache_bytes": stored,
        "not_modelled": list(model.unmodelled),
    }
    return totals, notes


def _cache_bytes(problem: Problem) -> int:
    """One layer's cache. A windowed layer keeps only its window, and a shared prefix is stored once."""
    w = problem.workload
    own = shared = 0
    for keys in filter(None, w.keys_each):
        first = max(0, keys - (w.window or keys))
        own += keys - max(first, w.shared_prefix)
        shared = max(shared, w.shared_prefix - first)
    if isinstance(problem, Attention):
        elements = w.heads_kv * sum(tensor.shape[3] for tensor in problem.cache)
    else:
        elements = (w.kv_lora_rank or w.head_dim) + (w.rope_dim or 0)
    return FORMATS[w.kv_dtype].bytes(own + shared, elements)
