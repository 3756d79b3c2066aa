"""Seeded random kernels, as source.

Every load has an address of its own and feeds a stored sum, so the compiler can neither merge nor drop it. Floats
go only through continuous functions and never steer, so rounding cannot grow into a different answer.
"""

import importlib.util
import random

import torch

SIZE = 16384  # of each float input. Pointers start in its middle, and steps either way stay inside.
TABLE = 64

TEMPLATE = """\
import triton
import triton.language as tl


@triton.jit
def kernel(X, Y, Table, Out, Trace, Sums, n, m, pitch):
    p, q = tl.program_id(0), tl.program_id(1)
    program = p * tl.num_programs(1) + q
    r, c = tl.arange(0, {rows})[:, None], tl.arange(0, {cols})[None, :]
    k = tl.arange(0, 16)
    tile = r * {cols} + c
    X += {middle}
    Y += {middle}
    acc = tl.zeros([{rows}, {cols}], tl.float32)
    carried = X + r * pitch + c
    count = p
{body}
    tl.store(Out + program * {rows} * {cols} + tile, acc + count)
"""


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick, self.between = self.random.choice, self.random.randint
        self.rows, self.cols = self.pick([(16, 16), (16, 16), (16, 32), (4, 32), (8, 8), (32, 2)])
        self.grid = self.between(1, 4), self.between(1, 3)
        self.names = 0

    def source(self):
        lines = self.block(["p", "q"], 0, self.between(2, 3)) + self.loop(["p", "q"], 0)
        return TEMPLATE.format(rows=self.rows, cols=self.cols, middle=SIZE // 2, body="\n".join(indent(lines)))

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    # Expressions. `known` names the small integers in scope, none of which is negative, the innermost last.

    def scalar(self, known):
        a, b, k = self.pick([known[-1], self.pick(known)]), self.pick(known), self.between(2, 5)
        return self.pick([a, a, f"({a} + {b})", f"({a} % {k})", f"({a} // {k})", f"({a} * {b} % 7)", f"min({a}, {k})"])

    def condition(self, known):
        a, k = self.scalar(known), self.between(2, 4)
        return self.pick([f"({a} + n) % {k} == 0", f"{a} < m - {k}", f"{a} + {k} >= m", f"{a} != m - {k}"])

    def mask(self, known, r="r", c="c"):
        def term():
            a, k = self.scalar(known), self.between(2, 5)
            edges = [f"{r} < n - {a}", f"{c} + {a} * {k} < 2 * n", f"{c} >= m - {a}", f"{r} + {a} + m >= {c}"]
            combs = [f"({c} + {a} + n) % {k} != 0", f"({r} ^ {c}) > m - {a}", self.condition(known)]
            return f"({self.pick(edges + edges + combs)})"

        return self.pick([term(), f"{term()} & {term()}", f"{term()} & {term()}", f"{term()} | {term()}"])

    def address(self, known, r="r", c="c"):
        row = self.pick([f"{r} * pitch", f"{r} * 32", f"{r} * -17", f"{r} // 2 * 24", f"({r} + q) % m * 40", r])
        col = self.pick([c, c, c, f"{c} * 2", f"{c} * -1", f"{c} * 9", f"({c} ^ 5)", f"{c} % n"])
        step = self.pick([1, 3, 8, 16, -5, -16])
        return f"{self.pick('XY')} + {self.offset()} + {self.scalar(known)} * {step} + {row} + {col}"

    def offset(self):
        self.names += 1
        return 8 * self.names + self.pick([0, 0, self.between(1, 7)])

    def load(self, address, known, **axes):
        if self.random.random() < 0.2:
            return f"tl.load({address})"
        return f"tl.load({address}, mask={self.mask(known, **axes)}, other={self.pick([0.0, 0.5, -1.0])})"

    def expression(self, x, depth=2):
        """A function of x, and perhaps of the sum so far."""
        if not depth:
            return x
        x = self.expression(x, depth - 1)
        alone = [f"tl.sin({x})", f"tl.sigmoid({x})", f"tl.sqrt(1 + tl.abs({x}))", f"tl.exp2(-tl.abs({x}))"]
        mixed = [f"({x} * tl.cos(acc))", f"tl.maximum({x}, 0.5 * acc)", f"({x} / (2 + tl.abs(acc)))"]
        return self.pick([*alone, *mixed, f"tl.where(r + n > 2 * c, {x}, 0.25)", f"({x} - 0.125 * c)"])

    # Statements, as lists of lines.

    def block(self, known, depth, length):
        simple = [self.read, self.read, self.advance, self.gather, self.reduce, self.write, self.accumulate]
        simple += [self.dot] * (min(self.rows, self.cols) >= 16)
        nested = [self.loop, self.branch, self.branch] * (depth < 2) + [self.leave] * (depth == 0)
        return [line for _ in range(length) for line in self.pick(simple + nested)(known, depth)]

    def read(self, known, depth):
        return [f"acc = 0.5 * acc + {self.expression(self.load(self.address(known), known))}"]

    def advance(self, known, depth):
        step = self.pick(["1", "4", "-3", "8", "m", self.scalar(known) + " % 4"])
        return [f"acc += 0.25 * {self.load(f'carried + {self.offset()}', known)}", f"carried += {step}", "count += 1"]

    def gather(self, known, depth):
        pages, place = self.name("pages"), f"({self.offset()} + {self.scalar(known)} + r // {self.pick([1, 4])})"
        address = f"Y + {self.offset()} + {pages} * {self.pick([16, 37, -64])} + c"
        return [
            f"{pages} = tl.load(Table + {place} % {TABLE})",
            f"acc += 0.125 * {pages} * {self.load(address, known)}",
        ]

    def reduce(self, known, depth):
        x, axis = self.load(self.address(known), known), self.between(0, 1)
        reduced = f"tl.{self.pick(['sum', 'max', 'min'])}({x} + tl.sin(acc), {axis}, keep_dims=True)"
        return [f"acc = 0.5 * acc + 0.0625 * {self.pick([reduced, reduced, f'tl.cumsum({x}, {axis})'])}"]

    def dot(self, known, depth):
        a, b = (self.load(self.address(known, **k), known, **k) for k in ({"c": "k[None, :]"}, {"r": "k[:, None]"}))
        return [f'acc = tl.dot(0.125 * {a}, {b}, 0.5 * acc, input_precision="ieee")']

    def write(self, known, depth):
        place = self.pick(["tile", "2 * tile", f"c * {self.rows} + r", "1023 - tile"])
        return [f"tl.store(Trace + program * 1024 + {place}, acc, mask={self.mask(known)})", "tl.debug_barrier()"]

    def accumulate(self, known, depth):
        place = f"{self.scalar(known)} + r * {self.pick([0, 3, 32])} + c"
        return [f"tl.atomic_add(Sums + {place}, 0.0625 * tl.sin(acc), mask={self.mask(known)})"]

    def loop(self, known, depth):
        j, trips = self.name("j"), self.name("trips")
        looked_up = f"tl.load(Table + ({self.offset()} + {self.scalar(known)}) % {TABLE})"
        bounds = [looked_up, looked_up, f"{self.scalar(known)} % 4 + m - 4", "m"] + ["n", "n + p"] * (depth == 0)
        start = [f"{trips} = {self.pick(bounds)}", f"count += {trips}"]
        body = indent(self.block([*known, j], depth + 1, self.between(1, 3)))
        step = self.between(1, 3)
        if self.random.random() < 0.25:
            return [*start, f"{j} = q", f"while {j} < {trips}:", *body, f"    {j} += {step}"]
        span = self.pick([trips, trips, f"q, {trips}, {step}", f"{trips}, 0, -{step}"])
        return [*start, f"for {j} in range({span}):", *body]

    def branch(self, known, depth):
        lines = [f"if {self.condition(known)}:", *indent(self.block(known, depth + 1, self.between(1, 2)))]
        return lines + self.pick([[], ["else:", *indent(self.block(known, depth + 1, 1))]])

    def leave(self, known, depth):
        out = f"Out + program * {self.rows * self.cols} + tile"
        return [f"if program % 3 == m - {self.between(3, 4)}:", f"    tl.store({out}, acc - count)", "    return"]


def indent(lines):
    return ["    " + line for line in lines]


def launch(path, seed):
    """Run the kernel that this seed wrote to a file. Returns its outputs."""
    torch.manual_seed(seed)
    x, y, table = torch.randn(SIZE), torch.randn(SIZE), torch.randint(8, (TABLE,), dtype=torch.int32)
    outputs = {"Out": torch.zeros(12 * 512), "Trace": torch.zeros(12 * 1024), "Sums": torch.zeros(2048)}
    n, pitch = 9 + seed % 11, (32, 19, 40)[seed % 3]
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.kernel[Writer(seed).grid](x, y, table, *outputs.values(), n, 5, pitch)
    return outputs


def run(path, seed):
    return {name: tensor.numpy() for name, tensor in launch(path, seed).items()}
