"""FlashAttention's split-KV rule, which both of its generations use."""

from kernels_ref._library.tiling import cdiv

MOST_SPLITS = 128
_FULL_ENOUGH = 0.8
_NEAR_THE_BEST = 0.85


def fills(tiles: int, slots: int) -> bool:
    """Whether this many tiles keep the chip busy with no split."""
    return tiles >= _FULL_ENOUGH * slots


def wave_splits(tiles: int, slots: int, blocks: int, *, distinct: bool = False) -> int:
    """The fewest splits whose last wave is nearly as full as it can be.

    With `distinct`, a count is passed over if the one before it gives a split as many blocks.
    """
    if not tiles or fills(tiles, slots):
        return 1
    counts = range(1, max(1, min(MOST_SPLITS, slots, blocks)) + 1)
    fullness = {
        n: tiles * n / (slots * cdiv(tiles * n, slots))
        for n in counts
        if n == 1 or not distinct or cdiv(blocks, n) != cdiv(blocks, n - 1)
    }
    enough = _NEAR_THE_BEST * max(fullness.values())
    return next(n for n, share in fullness.items() if share >= enough)


def overlap(a: range, b: range) -> range:
    """What two runs have in common."""
    start = max(a.start, b.start)
    return range(start, max(start, min(a.stop, b.stop)))
