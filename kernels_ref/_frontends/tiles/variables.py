"""What a body's own variables hold. If that changes from one iteration to the next, later ones may differ too."""

from types import FrameType, ModuleType

import numpy as np

_DEPTH = 4


def plain_locals(frame: FrameType) -> dict[str, object]:
    """The numbers and text in a function's variables, however they are wrapped. Tiles, views and blocks have none."""
    return {name: _plain(value, _DEPTH) for name, value in frame.f_locals.items()}


def _plain(value: object, depth: int) -> object:
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if not depth or type(value).__module__.startswith("kernels_ref.") or isinstance(value, ModuleType | type):
        return None
    if isinstance(value, list | tuple | set):
        return [_plain(part, depth - 1) for part in value]
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return [_plain(part, depth - 1) for part in fields.values()] or None
