"""The PyTorch call that `measure` times. Run as a program, it makes that call once for a profiler."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from hwspecs.support.errors import Refusal
from kernels_ref.problems.workload import Workload

TYPES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}

_MOST_CPU_ELEMENTS = 2**30
# A cache that is not strict LRU takes more than one call to settle.
_WARMING_CALLS = 3


@contextmanager
def attention_call(torch: Any, w: Workload, device: str) -> Iterator[Callable[[], object]]:
    """A function that makes the call on random arrays, with the flash back end."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.attention.bias import causal_lower_right

    queries, keys = w.queries[0], w.keys_each[0]
    sizes = [(w.heads_q, queries, w.head_dim), (w.heads_kv, keys, w.head_dim), (w.heads_kv, keys, w.head_dim_v)]
    if device == "cpu" and w.batch * sum(map(math.prod, sizes)) > _MOST_CPU_ELEMENTS:
        raise Refusal(f"Its arrays exceed the limit of {_MOST_CPU_ELEMENTS:,} elements on a CPU.")
    q, k, v = (torch.randn(w.batch, *size, device=device, dtype=getattr(torch, TYPES[w.dtype])) for size in sizes)
    options: dict[str, Any] = {"enable_gqa": w.group > 1, "scale": w.scale}
    if w.causal and queries > 1:  # PyTorch's own flag aligns the mask top left
        options |= {"is_causal": True} if queries == keys else {"attn_mask": causal_lower_right(queries, keys)}
    backends = [SDPBackend.FLASH_ATTENTION, *([SDPBackend.MATH] if device == "cpu" else [])]
    with torch.inference_mode(), sdpa_kernel(backends):
        yield partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, **options)


def _profile(workload: str, device: str) -> None:
    import torch

    torch.cuda.set_device(torch.device(device).index or 0)  # profiling starts on the current device only
    with attention_call(torch, Workload.model_validate_json(workload), device) as call:
        for _ in range(_WARMING_CALLS):
            call()
        torch.cuda.synchronize(device)
        with torch.cuda.profiler.profile():
            call()
            torch.cuda.synchronize(device)


if __name__ == "__main__":
    _profile(*sys.argv[1:])
