"""A launch's Python arguments: as the evaluator takes them, and as a result shows them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kernels_ref._frontends.triton.arguments import Argument, Descriptor
from kernels_ref._frontends.triton.host.tensors import Host

# Options that a config shows where they are not at these defaults.
_OPTIONS = {"num_ctas": 1, "maxnreg": None, "waves_per_eu": 0, "matrix_instr_nonkdim": 0, "kpack": 1}


class Binding(NamedTuple):
    arguments: dict[str, Argument]
    """Those that TTIR has. Triton has built the others in: constexprs, None, and integers that are 1."""
    shown: dict[str, Any]
    config: dict[str, Any]


def bind(kernel: Any, given: Sequence[Any], host: Host) -> Binding:
    found, constexprs = Binding({}, {}, {}), {own.name for own in kernel.src.fn.params if own.is_constexpr}
    for (argument, kinds), whole in zip(kernel.src.signature.items(), given, strict=False):
        if argument in constexprs:
            found.config[argument] = _shown(whole)
            continue
        for name, kind, value in _flattened(argument, kinds, whole):
            found.shown[name] = _shown(value)
            if kind.startswith("tensordesc"):
                sizes = (tuple(map(int, own)) for own in (value.shape, value.strides))
                padding = getattr(value, "padding", "") == "nan"
                found.arguments[name] = Descriptor(host.pointer(name, value.base), next(sizes), next(sizes), padding)
            elif kind != "constexpr":
                found.arguments[name] = host.pointer(name, value) if kind.startswith("*") else value
    options = {name: getattr(kernel.metadata, name, usual) for name, usual in _OPTIONS.items()}
    found.config.update(num_warps=kernel.metadata.num_warps, num_stages=kernel.metadata.num_stages)
    found.config.update((name, value) for name, value in options.items() if value != _OPTIONS[name])
    return found


def _flattened(name: str, kind: Any, value: Any) -> Iterator[tuple[str, str, Any]]:
    if not isinstance(kind, tuple):
        yield name, kind, value
        return
    labels = [f".{field}" for field in getattr(value, "_fields", ())] or [f"[{n}]" for n in range(len(kind))]
    for label, own, part in zip(labels, kind, value, strict=True):
        yield from _flattened(name + label, own, part)


def _shown(value: Any) -> Any:
    value = getattr(value, "value", value)  # a tl.constexpr, or an enum
    if hasattr(value, "block_shape") or hasattr(value, "data_ptr"):
        tensor = getattr(value, "base", value)
        return f"{str(tensor.dtype).removeprefix('torch.')}[{','.join(map(str, tensor.shape))}]"
    if isinstance(value, tuple):
        return [_shown(part) for part in value]
    plain = value is None or isinstance(value, int | str) or (isinstance(value, float) and value - value == 0)
    return value if plain else getattr(value, "__name__", str(value))
