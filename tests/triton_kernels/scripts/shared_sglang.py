"""SGLang's decode and extend, called by `sglang_calls.py` from the folder given."""

import importlib.metadata
import inspect
import sys
import types
from pathlib import Path

import torch
from reference import check_attention, randn

sys.path.append(sys.argv[1])
import sglang_calls

# SGLang's parent packages import a whole server, so empty ones stand in for them.
site = Path(importlib.metadata.distribution("sglang").locate_file(""))
for name in ("sglang", "sglang.srt", "sglang.srt.utils", "sglang.srt.layers", "sglang.srt.layers.attention"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(site.joinpath(*name.split(".")))]
vars(sys.modules["sglang.srt.utils"]).update(is_cuda=lambda: True, is_hip=lambda: False)


def bf16(*shape):
    return randn(*shape, dtype=torch.bfloat16)


def launch(call):
    """Make the call, and return the tensors that it holds."""
    call()
    return types.SimpleNamespace(**inspect.getclosurevars(call).nonlocals)


for heads_kv, draw in ((2, bf16), (4, randn)):  # without grouped heads, the kernel has no dot
    held = launch(sglang_calls.decode(draw, 2, 4, heads_kv, seq_kv=75, head_dim=32, splits=4, device="cuda"))
    places = held.places.view(2, 75)
    check_attention(held.out[:, None], held.q[:, None], held.k[places], held.v[places], tolerance=0.03)

held = launch(sglang_calls.extend(bf16, 2, 4, 2, seq_q=37, seq_kv=110, head_dim=32, device="cuda"))
out, q, k, v, old_k, old_v = (
    x.unflatten(0, (2, -1)) for x in (held.out, held.q, held.k, held.v, held.old_k, held.old_v)
)
check_attention(out, q, torch.cat([old_k, k], 1), torch.cat([old_v, v], 1), tolerance=0.03)
