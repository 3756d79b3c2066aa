"""From the machine code: the instructions that a thread runs in each of a kernel's loops, and outside them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from kernels_ref._frontends.triton.ttir.tree import ACCESSES, DOT, LOOPS, Block, Op

# Of a thread's instructions: those of the matrix, vector and special function units, and those that only take a turn to
# issue. Then the bytes that it spills or fetches back, and those that it loads and stores.
MATRIX, VECTOR, SPECIAL, OTHER, SPILLED, MOVED = "matrix", "vector", "special", "other", "spilled", "moved"
Mix = Counter[str]
SourceLine = tuple[str, int]

# The first that fits an instruction applies. NVIDIA's names are in capitals.
_KINDS = {
    r"NOP": "",
    r"\w*MMA|v_s?mfma": MATRIX,
    r"MUFU|v_(exp|log|rcp|rsq|sqrt|sin|cos)_": SPECIAL,
    r"LDL|STL|scratch_": SPILLED,
    r"LDG(?!DEP)|STG|RED|ATOMG|(global|buffer|flat)_(load|store|atomic)": MOVED,
    r"F(?!ENCE)|H(ADD|MUL|FMA|SET|MNMX)|IMAD|v_": VECTOR,
    r"[A-Z]": OTHER,
}
_WIDTHS = {r"128|x4": 16, r"x3": 12, r"64|x2": 8, r"[US]16|short": 2, r"[US]8|byte": 1, r"": 4}
_INSTRUCTION = re.compile(r"\s+(?:/\*\w+\*/\s+(?:@\S+ )?)?([A-Z][\w.]*|[a-z]+_\w+)(.*)")
_SOURCE = re.compile(r'//## File "([^"]*)", line (\d+)|\.loc\s.*; (\S*?):(\d+)')


class _Instruction(NamedTuple):
    name: str
    source: SourceLine


class Assembly:
    """`text` is NVIDIA's SASS or AMD's GCN, with its source lines."""

    def __init__(self, text: str) -> None:
        self._code: list[_Instruction] = []
        labels: dict[str, int] = {}
        jumps, source = [], ("", 0)
        for line in text.partition(".amdhsa_kernel")[0].splitlines():
            if found := _SOURCE.search(line):
                source = PurePath(found[1] or found[3]).name, int(found[2] or found[4])
            elif label := re.match(r"(\.L\w+):", line):
                labels[label[1]] = len(self._code)
            elif found := _INSTRUCTION.match(line):
                self._code.append(_Instruction(found[1], source))
                jumps += [(labels[to], len(self._code)) for to in re.findall(r"\.L\w+", found[2]) if to in labels]
        # Behind the last exit lie only the rare paths: a slow division, or a wait that failed at first.
        del self._code[1 + max(n for n, own in enumerate(self._code) if own.name in ("EXIT", "s_endpgm")) :]
        self._loops = [range(*ends) for ends in dict(own for own in jumps if own[1] <= len(self._code)).items()]

    def mixes(self, kernel: Block, threads: int) -> dict[Op | None, Mix]:
        """For one iteration of each loop that is still one, without those inside it; and under None, for the rest."""
        found: dict[Op | None, Mix] = {}
        left, free = set(range(len(self._code))), list(self._loops)
        for loop in _inside_out(kernel):
            if span := self._match(loop, free):
                free.remove(span)
                mix, left = self._mix(left.intersection(span)), left.difference(span)
                times = _unrolled(loop, mix, threads)
                found[loop] = Counter({kind: amount // times for kind, amount in mix.items()})
        return found | {None: self._mix(left) - self._peeled(found, left)}

    def _peeled(self, loops: dict[Op | None, Mix], outside: set[int]) -> Mix:
        """The last iterations, where the pipeliner has written them out behind their loops. Their dots show it."""
        dots = {loop: [op for op in own_ops(loop.blocks[-1]) if op.name == DOT] for loop in loops if loop}
        each = sum((loops[loop] for loop in dots if dots[loop]), Counter[str]())
        lines = _lines(op for own in dots.values() for op in own)
        copies = self._mix({n for n in outside if self._code[n].source in lines})[MATRIX] // max(1, each[MATRIX])
        return Counter({kind: copies * amount for kind, amount in each.items()})

    def _match(self, loop: Op, spans: list[range]) -> range | None:
        """The first of the innermost loops in the machine code that have about as many of a loop's lines as any."""
        lines = _lines(op for block in loop.blocks for op in own_ops(block))
        shares = {span: len(lines & {self._code[n].source for n in span}) / max(1, len(lines)) for span in spans}
        best = max([0.5, *shares.values()])
        fitting = [span for span, share in shares.items() if share >= 0.75 * best]
        innermost = (a for a in fitting if not any(b != a and a.start <= b.start and b.stop <= a.stop for b in fitting))
        return min(innermost, key=lambda span: span.start, default=None)

    def _mix(self, places: set[int]) -> Mix:
        mix: Mix = Counter()
        for name, times in Counter(self._code[n].name for n in places).items():
            kind = next((kind for pattern, kind in _KINDS.items() if re.match(pattern, name)), "")
            if kind in (SPILLED, MOVED):
                mix[kind] += times * next(width for pattern, width in _WIDTHS.items() if re.search(pattern, name))
                kind = OTHER
            mix[kind] += times
        return mix


def own_ops(block: Block) -> Iterator[Op]:
    """A block's operations and those of its branches, but not those of its loops."""
    for op in block.ops:
        yield op
        for inner in op.blocks if op.name == "scf.if" else ():
            yield from own_ops(inner)


def _lines(ops: Iterable[Op]) -> set[SourceLine]:
    return {(PurePath(op.location[0].file).name, op.location[0].line) for op in ops if op.location}


def _inside_out(block: Block) -> Iterator[Op]:
    for loop in (op for op in own_ops(block) if op.name in LOOPS):
        for inner in loop.blocks:
            yield from _inside_out(inner)
        yield loop


def _unrolled(loop: Op, mix: Mix, threads: int) -> int:
    """How many iterations the machine code does in one, to judge by the bytes that it moves."""
    ops = [op for block in loop.blocks for op in own_ops(block)]
    if any(op.name == DOT for op in ops):  # its size keeps the compiler from it, unless TTIR has done it already
        return 1
    moved = sum(max(1, op.tile.elements // threads) * op.tile.number.size for op in ops if op.name in ACCESSES)
    return 1 << max(0, (mix[MOVED] // moved).bit_length() - 1) if moved else 1
