"""What each of TTIR's operations costs a core.

The machine code says how many instructions a loop has, address arithmetic and spills included. TTIR says only how to
share them out among the loop's operations and branches.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from hwspecs.interface import Chip
from kernels_ref import ir
from kernels_ref._frontends.triton.compiled.assembly import OTHER, SPECIAL, SPILLED, VECTOR
from kernels_ref._frontends.triton.compiled.binary import Binary, target_of
from kernels_ref._frontends.triton.compiled.layouts import Dot
from kernels_ref._frontends.triton.evaluator import tiles
from kernels_ref._frontends.triton.evaluator.elementwise import TRANSCENDENTAL, math_name
from kernels_ref._frontends.triton.ttir.tree import CONTROL, DOT, LOADS, Block, Op

# One address and one mask serve a whole vector of elements.
_INTEGER_SHARE = 1 / 8
# What a matrix unit's product of fp32 takes, in 16-bit ones. With split operands it is several products.
_FP32_COSTS = {"tf32": 2, "tf32x3": 6, "bf16x3": 3, "bf16x6": 6, "ieee": 8}
_WARPGROUP = 4


def operand_kind(op: Op, dot: Dot) -> tuple[str, float]:
    """The format at whose rate a dot runs, and how many products of that format one of its own takes.

    A matrix instruction takes as many bytes of K whatever their type, so tf32 and int8 follow from the 16-bit rate.
    """
    number = dot.operand or op.operands[0].type.number
    if dot.instruction == "fma" or number.bits == 64:
        return "fp64" if number.bits == 64 else "fp32", 1
    if number.is_float and number.bits == 8:
        return "fp8", 1
    if op.operands[0].type.number.bits == 32:
        return "bf16", _FP32_COSTS.get(op.attribute("inputPrecision"), _FP32_COSTS["ieee"])
    return "fp16" if number.stored == "float16" else "bf16", number.bits / 16


class Costs:
    """`runs` are those of each block, over all programs."""

    def __init__(self, binary: Binary, chip: Chip, runs: Mapping[Block, int]) -> None:
        self._binary, self._runs, target = binary, runs, target_of(chip)
        # The time to issue an instruction, and that of a special function, in those of a plain vector instruction.
        alu = chip.rate("alu").per_cycle
        self._issue, self._special = alu / (target.schedulers * target.warp_size), alu / chip.rate("exp").per_cycle
        self._scales: dict[Op, tuple[float, float, float]] = {}
        for loop, mix in binary.mixes.items():
            self._share(loop.blocks if loop else [binary.kernel], mix)

    def work(self, ops: list[Op]) -> Iterator[ir.Work]:
        """Of some operations together."""
        yield from (self._matmul(op) for op in ops if op.name == DOT)
        vector = special = spilled = 0.0
        for op in ops:
            (weight, functions), scales = self._weights(op), self._scales[op]
            vector += weight * scales[0] * (op.name != DOT)
            special, spilled = special + functions * scales[1], spilled + weight * scales[2]
        found: dict[ir.Work, float] = {ir.Vector("alu", vector): vector, ir.Vector("exp", special): special}
        yield from (work for work, amount in (found | {ir.Spill(spilled, "spills"): spilled}).items() if amount)

    def _share(self, blocks: list[Block], mix: Counter[str]) -> None:
        members = [member for block in blocks for member in self._members(block, 1.0)]
        weight, functions = (sum(self._weights(op)[n] * times for op, times in members) or 1 for n in (0, 1))
        # Other instructions issue while the vector unit works, so they count only where issuing takes longer.
        issuing = (mix[VECTOR] + mix[SPECIAL] + mix[OTHER]) * self._issue
        amounts = max(mix[VECTOR], issuing - mix[SPECIAL] * self._special), mix[SPECIAL], mix[SPILLED]
        vector, special, spilled = (amount * self._binary.threads for amount in amounts)
        self._scales |= {op: (vector / weight, special / functions, spilled / weight) for op, _ in members}

    def _members(self, block: Block, times: float) -> Iterator[tuple[Op, float]]:
        """The operations behind a stretch of machine code, and how often it holds each: a short loop is written out."""
        for op in block.ops:
            yield op, times
            for inner in op.blocks if op.name in CONTROL and op not in self._binary.mixes else ():
                trips = 1 if op.name == "scf.if" else self._runs[inner] / max(1, self._runs[block])
                yield from self._members(inner, times * trips)

    def _weights(self, op: Op) -> tuple[float, float]:
        """About how many instructions all threads spend on it, and how many of them are special functions."""
        threads = self._binary.threads
        if op.name == DOT:
            rows, columns, depth = op.product
            return rows * columns * depth * (self._binary.dot(op).instruction == "fma"), 0
        if op.name in tiles.FREE or op.name in CONTROL:
            return 0, 0
        types = [var.type for var in (*op.results, *op.operands)]
        elements = max(own.elements for own in types)
        share = 1 if any(own.own.is_float for own in types) else _INTEGER_SHARE
        return max(threads, elements * share), max(threads, elements) * (math_name(op) in TRANSCENDENTAL)

    def _matmul(self, op: Op) -> ir.Matmul:
        (rows, columns, depth), dot, number = op.product, self._binary.dot(op), op.operands[0].type.number
        format, cost = operand_kind(op, dot)
        if format in ("fp32", "fp64"):
            return ir.Matmul((rows, columns, depth), format, "fma")
        # Warps that the result has no room for repeat the work of others.
        rows, columns = (
            max(own, warps * least) for own, warps, least in zip((rows, columns), dot.warps, dot.least, strict=True)
        )
        rereads = dot.warps[0] // (_WARPGROUP if dot.instruction == "wgmma" else 1)
        staged = dot.left_in_scratchpad or self._loads_its_left(op)
        read = depth * number.size * (columns * rereads + rows * dot.warps[1] * staged)
        mode = {"mma": "mma", "mfma": "wide" * (dot.least[0] == 32)}.get(dot.instruction, "")
        return ir.Matmul((rows, columns, int(depth * cost)), format, mode, read)

    def _loads_its_left(self, dot: Op) -> bool:
        """Whether a dot's own block loads its left operand. One that comes from elsewhere waits in registers."""
        block = next(block for block in self._runs if dot in block.ops)
        return any(dot.operands[0] in op.results for op in block.ops if op.name in LOADS)
