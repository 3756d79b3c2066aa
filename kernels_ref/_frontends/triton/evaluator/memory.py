"""Global memory. Each argument has a window of addresses to itself, so an address tells whose it is."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from kernels_ref._frontends.triton.arguments import Pointer, Storage
from kernels_ref._frontends.triton.evaluator.integers import add, compare
from kernels_ref._frontends.triton.evaluator.values import Value, apply
from kernels_ref._frontends.triton.ragged import factorize, spread
from kernels_ref._frontends.triton.ttir.tree import Op
from kernels_ref._frontends.triton.ttir.types import Number
from kernels_ref.ir import Array

# Far above any address of the host's. A storage begins in the middle of its window, as a pointer may stray either way.
_FIRST, _WINDOW = 3 * 2**59, 2**44
_WITHOUT_VALUES = (
    "Leave out --no-values, or values=False. Or, if it is a table that follows from a kernel's floats or from over "
    "1 MiB of PyTorch's, make it from integers, as with torch.randint."
)
_UPDATES: dict[str, Any] = {
    **dict.fromkeys(("add", "fadd"), np.add),
    **dict.fromkeys(("max", "umax", "fmax"), np.maximum),
    **dict.fromkeys(("min", "umin", "fmin"), np.minimum),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class Memory:
    """With no `floats`, their values count as unknown. A `rehearsal` writes to copies."""

    def __init__(self, addressed: Callable[[], Mapping[int, Pointer]], floats: bool, rehearsal: bool) -> None:
        self._addressed, self._floats, self._rehearsal = addressed, floats, rehearsal
        self._windows: list[Pointer] = []
        self._copies: dict[Storage, Array] = {}

    def for_a_trial(self) -> "Memory":
        """The same memory, for a run whose writes are to be forgotten."""
        trial = Memory(self._addressed, self._floats, rehearsal=True)
        trial._windows = self._windows
        return trial

    def address(self, pointer: Pointer) -> int:
        if pointer not in self._windows:
            self._windows.append(pointer)
        return _start(self._windows.index(pointer)) + pointer.offset

    def from_host(self, name: str, addresses: Array) -> Array:
        """Addresses from a table of `data_ptr()`s, as those of tensors that go by `name`."""
        found = addresses.copy()
        for first, pointer in self._addressed().items() if addresses.min() < _FIRST else ():
            if (inside := (addresses >= first) & (addresses < first + pointer.storage.size)).any():
                found[inside] += self.address(pointer._replace(name=name)) - first
        return found

    def knows(self, storage: Storage, number: Number) -> bool:
        return storage.data is not None and (self._floats or not number.is_float)

    def by_argument(self, op: Op, address: Value, mask: Value) -> Iterator[tuple[Pointer, Value, Value]]:
        """Each argument that an access reaches, with the offsets into its storage and the mask of that share."""
        first, last = ((bound - _FIRST) // _WINDOW for bound in address.bounds)
        sure = first == last and 0 <= first < len(self._windows)
        for window in [first] if sure else self._reached(op, address, mask):
            offsets, own = add(address, _like(address, -_start(window))), mask
            if not sure:
                above = compare(np.greater_equal, offsets, _like(address, -_WINDOW // 2))
                own = Value([*mask.parts, *above.parts, *compare(np.less, offsets, _like(address, _WINDOW // 2)).parts])
            yield self._windows[window], offsets, own

    def load(self, op: Op, pointer: Pointer, offsets: Value, mask: Value, otherwise: Value) -> Value:
        """What lies outside the storage reads as zero."""
        number = op.tile.number
        contents = self._contents(op, pointer, writing=False)

        def read(offsets: Array, mask: Array, otherwise: Array) -> Array:
            places = offsets // number.size
            found = contents.take(places, mode="clip") if len(contents) else np.zeros(places.shape)
            found = found.astype(number.held, copy=False)
            if places.min() < 0 or places.max() >= len(contents):
                found[(places < 0) | (places >= len(contents))] = 0
            return found if mask.all() else np.where(mask, found, otherwise)

        return apply(read, offsets, mask, otherwise)

    def write(self, op: Op, pointer: Pointer, offsets: Array, operands: list[Array], answer: bool) -> Array | None:
        """A store or an atomic, element by element in order. To `answer` is to return what each found there."""
        number, kind = op.tile.number, "store" if "store" in op.name else "cas" if "cas" in op.name else op.word
        contents, places = self._contents(op, pointer, writing=True), offsets // number.size
        inside = np.flatnonzero((places >= 0) & (places < len(contents)))
        places, operands = places[inside], [own[inside].astype(number.stored) for own in operands]
        if kind in ("umax", "umin", "fmax", "fmin") or "xui" in op.text:  # a descriptor has the sign in its type
            seen = f"{'f' if kind.startswith('f') else 'u'}{number.size}"
            contents, operands = contents.view(seen), [own.view(seen) for own in operands]
        if kind not in (*_UPDATES, "store", "exch", "cas"):
            raise op.slip(f"perfsim cannot run the atomic operation '{kind}'.")
        if kind in _UPDATES and not answer:
            _UPDATES[kind].at(contents, places, operands[0])
            return None
        found = np.zeros(len(offsets), contents.dtype)
        for turn in [slice(None)] if kind == "store" else _turns(places):
            old, new = contents[places[turn]], operands[-1][turn]
            if kind == "cas":
                new = np.where(number.to_bits(old) == number.to_bits(operands[0][turn]), new, old)
            found[inside[turn]], contents[places[turn]] = old, _UPDATES[kind](old, new) if kind in _UPDATES else new
        return found.view(number.stored).astype(number.held)

    def _reached(self, op: Op, address: Value, mask: Value) -> list[int]:
        windows = apply(lambda at, on: np.where(on, np.maximum(at - _FIRST, -1) // _WINDOW, -2), address, mask)
        reached = [int(window) for window in np.unique(windows.parts[0].data) if window != -2]
        if reached and not 0 <= reached[0] <= reached[-1] < len(self._windows):
            raise op.slip("this address lies nowhere near any tensor. Check the index or the pointer that it is from.")
        return reached

    def _contents(self, op: Op, pointer: Pointer, writing: bool) -> Array:
        storage, number = pointer.storage, op.tile.number
        if storage.data is None or not self.knows(storage, number):
            remedy = "Give it real values." if self._floats else _WITHOUT_VALUES
            raise op.slip(f"the kernel's course depends on the values of '{pointer.name}', which are unknown. {remedy}")
        if writing and self._rehearsal and storage not in self._copies:
            self._copies[storage] = storage.data.copy()
        data = self._copies.get(storage, storage.data)
        return data[: len(data) // number.size * number.size].view(number.stored)


def _start(window: int) -> int:
    return _FIRST + window * _WINDOW + _WINDOW // 2


def _like(value: Value, number: int) -> Value:
    return Value.of(np.full((1,) * value.parts[0].data.ndim, number))


def _turns(places: Array) -> list[Array]:
    """Elements in groups that each touch no place twice: the first at each place, then the second, and so on."""
    numbers = factorize(places)[0]
    turn = np.empty(len(places), np.int64)
    turn[np.argsort(numbers, kind="stable")] = spread(np.bincount(numbers))[1]
    return np.split(np.argsort(turn, kind="stable"), np.cumsum(np.bincount(turn))[:-1])
