"""Pairing each send with its receive, from the recordings alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from kernels_ref._frontends.tiles.placing import Placed
from kernels_ref._frontends.tiles.recorder import Message, Part, Repeat, actions
from kernels_ref._frontends.tiles.skeleton import Recorded
from kernels_ref._frontends.tiles.tensors import Peer
from kernels_ref.ir import KernelError


def check_messages(placed: Placed) -> Iterator[str]:
    """Refuse a receive of another size than its send. Yield a note for one that differs just in type or in shape."""
    for sender, receiver in _channels(placed):
        ends = [(sender, True, receiver.task.rank), (receiver, False, sender.task.rank)]
        parts = [_only(own.skeleton.recorder.parts, own, sends, rank) for own, sends, rank in ends]
        if len({(op.bytes, op.shapes) for own in parts for op in _listed(own)}) < 2:
            continue
        # Messages that are left over, or never come, show when the launch is played.
        for sent, wanted in zip(actions(parts[0], sender.slots), actions(parts[1], receiver.slots), strict=False):
            assert isinstance(sent, Message) and isinstance(wanted, Message)
            if (sent.bytes, sent.shapes) != (wanted.bytes, wanted.shapes):
                text = (
                    f"{wanted.line}: this receive expects tiles of {list(wanted.shapes)} in {wanted.bytes:,} bytes, "
                    f"but {sent.line} sends {list(sent.shapes)} in {sent.bytes:,}. Give it the shapes and types that "
                    "are sent."
                )
                if sent.bytes != wanted.bytes and sent.shapes != wanted.shapes:
                    raise KernelError(text)
                yield f"Warning: {text}"


def _channels(placed: Placed) -> Iterator[tuple[Recorded, Recorded]]:
    """Each pair of tasks whose items are in one team somewhere, and of which the first names the second as a peer."""
    peers = [{slot._rank for slot in own.slots if type(slot) is Peer} for own in placed.tasks]
    items = placed.launch.items
    talking = items.take(np.flatnonzero(np.array(list(map(bool, peers)))[items.task]))
    members = {
        (sequence, head, placed.tasks[task].task.team, placed.tasks[task].task.rank): task
        for task, sequence, head in zip(
            *(a.tolist() for a in (talking.task, talking.sequence, talking.head)), strict=True
        )
    }
    pairs = ((task, members.get((*place[:3], rank))) for place, task in members.items() for rank in peers[task])
    for sender, receiver in dict.fromkeys(pairs):
        if receiver is not None:
            yield placed.tasks[sender], placed.tasks[receiver]


def _only(parts: Sequence[Part], own: Recorded, sends: bool, rank: int) -> tuple[Part, ...]:
    """Just the messages to or from one rank, in their loops."""
    kept: list[Part] = []
    for part in parts:
        if isinstance(part, Repeat) and (inner := _only(part.parts, own, sends, rank)):
            kept.append(replace(part, parts=inner))
        elif isinstance(part, Message) and part.sends == sends:
            kept += [part for slot in part.slots if own.slots[slot]._rank == rank]
    return tuple(kept)


def _listed(parts: Sequence[Part]) -> Iterator[Message]:
    for part in parts:
        if isinstance(part, Repeat):
            yield from _listed(part.parts)
        elif isinstance(part, Message):
            yield part
