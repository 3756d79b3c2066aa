"""What a kernel says of the overheads that no data sheet has: its marks, and whose prices stand in for its own."""

from collections.abc import Mapping
from typing import NamedTuple

EACH = "cycles for each 1,024"


class Mark(NamedTuple):
    """What `core.mark` stands for. A profile prices it, from 0 to `most`; `typical` is a change that matters."""

    meaning: str = "A stall that the kernel marks"
    unit: str = "cycles a mark"
    most: float = 100_000
    typical: float = 500
    vector: bool = False
    """It is vector work that the counted operations miss, as opposed to waiting."""


# The marks that the library's bodies leave, which mean the same in every kernel.
SHARED_MARKS = {
    "item": Mark("Setting up and retiring a work item", "cycles", 100_000, 3_000),
    "step": Mark("Barriers and bookkeeping in a step", "cycles", 30_000, 500),
    "merge": Mark("Taking in one partial result", "cycles", 30_000, 3_000),
    "finish": Mark("Normalising and packing an output tile", "cycles", 30_000, 2_000),
    "scores": Mark("Softmax work beyond the counted operations", f"{EACH} scores", 2_000, 100, vector=True),
    "rescale": Mark("Rescaling the accumulator, likewise", f"{EACH} elements", 2_000, 100, vector=True),
    "merged": Mark("Merging, likewise", f"{EACH} elements", 2_000, 200),
    "tile": Mark("Staging Q in and the output out", f"{EACH} elements", 500, 30),
    "gather": Mark("Address arithmetic for a paged cache", f"{EACH} elements", 500, 15),
    "token": Mark("A full thread block's work to write one token to the cache", "cycles", 30_000, 2_000),
    "written": Mark("Its threads' turns through that token's heads", f"{EACH} elements", 2_000, 100),
    "parts": Mark("Fetching one more partial result in a merge launch", "cycles", 3_000, 200),
}
# The generations that lend their prices, most alike first. All leave the shared marks.
_LATENT = ("fa3-mla", "flashinfer-mla", "trtllm-mla")
PREFILL = ("flash", "trtllm-prefill", "fa3", "fa2", "aiter-v3", "tt-prefill", "flash-decode", *_LATENT)
DECODE = ("flash-decode", "trtllm-decode", "fa3", "fa2", "tt-decode", "aiter-v3", "flash", *_LATENT)


class Generation(NamedTuple):
    """One body of a kernel's code, with constants of its own. A plan or a launch names the one that it runs."""

    fits: tuple[str, ...] = ()
    """The constants that calibration fits: marks, "exposed", "power", "streaming" and "setup".

    By default, they are the usual ones and its own marks.
    """
    borrows: tuple[str, ...] = PREFILL
    """On a chip where it has no timings, it takes the constants of the first of these that has some."""
    starts: Mapping[str, float] = {}
    """Where a fit begins. A cost that starts at zero may hide behind the memory, where a fit feels no slope."""
