"""Small Triton kernels, each with a case that launches it and says what PyTorch makes of the same input.

No kernel here has a load that the compiler could drop or merge, so its source and its IR move the same bytes.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

CASES = {}


@dataclass
class Case:
    launch: object  # returns {name: (what the kernel wrote, what it should have written)}
    chips: tuple
    tolerance: float
    floats_steer: bool  # whether addresses or masks depend on floats, so that counting needs values


def case(*chips, tolerance=1e-5, floats_steer=False):
    def register(launch):
        CASES[launch.__name__] = Case(launch, chips or ("h100",), tolerance, floats_steer)
        return launch

    return register


def launch(name):
    torch.manual_seed(0)
    return CASES[name].launch()


def run(name):
    return {label: (comparable(got), comparable(want)) for label, (got, want) in launch(name).items()}


def comparable(tensor):
    return (tensor.double() if tensor.is_floating_point() else tensor.long()).numpy()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def blank(*shape, dtype=torch.float32):
    """An output in which an element that was never written shows."""
    return torch.full(shape, -77, dtype=dtype)


# Matrix products


@triton.jit
def grouped_matmul(A, B, C, m, n, k, TILE: tl.constexpr, GROUP: tl.constexpr, SUM: tl.constexpr):
    band, place = tl.program_id(0) // (GROUP * tl.cdiv(n, TILE)), tl.program_id(0) % (GROUP * tl.cdiv(n, TILE))
    height = min(tl.cdiv(m, TILE) - band * GROUP, GROUP)
    span = tl.arange(0, TILE)
    rows, cols = (band * GROUP + place % height) * TILE + span, place // height * TILE + span
    left = A + (rows % m)[:, None] * k + span[None, :]  # rows past the edge wrap round, and columns are masked
    right = B + span[:, None] * n + cols[None, :]
    total = tl.zeros([TILE, TILE], SUM)
    for remaining in range(k, 0, -TILE):
        a = tl.load(left, mask=span[None, :] < remaining, other=0.0)
        b = tl.load(right, mask=(span[:, None] < remaining) & (cols[None, :] < n), other=0.0)
        total = tl.dot(a, b, total, out_dtype=SUM)
        left += TILE
        right += TILE * n
    tl.store(C + rows[:, None] * n + cols[None, :], total, mask=(rows[:, None] < m) & (cols[None, :] < n))


def ragged_product(draw, dtype, total):
    m, n, k = 75, 41, 83
    a, b, c = draw(m, k), draw(k, n), blank(m, n, dtype=dtype)
    grouped_matmul[(3 * 2,)](a, b, c, m, n, k, TILE=32, GROUP=2, SUM=total)
    return {"c": (c, (a.double() @ b.double()).to(dtype))}


@case("h100", "mi300x", tolerance=2e-3)
def matmul_with_ragged_edges_in_grouped_order():
    return ragged_product(lambda *shape: torch.randn(shape).half(), torch.float16, tl.float32)


@case()
def matmul_of_int8():
    return ragged_product(lambda *shape: torch.randint(-128, 128, shape, dtype=torch.int8), torch.int32, tl.int32)


@case(tolerance=1e-3)
def matmul_of_fp8():
    return ragged_product(lambda *shape: torch.randn(shape).to(torch.float8_e4m3fn), torch.float32, tl.float32)


@triton.jit
def persistent_matmul(A, B, C, m, n, k, TILE: tl.constexpr):
    span, across = tl.arange(0, TILE), n // TILE
    for tile in tl.range(tl.program_id(0), m // TILE * across, tl.num_programs(0)):
        rows, cols = tile // across * TILE + span, tile % across * TILE + span
        total = tl.zeros([TILE, TILE], tl.float32)
        for step in range(k // TILE):
            inner = step * TILE + span
            a = tl.load(A + rows[:, None] * k + inner[None, :])
            b = tl.load(B + cols[:, None] * k + inner[None, :])
            total += tl.dot(a, b.T)
        tl.store(C + rows[:, None] * n + cols[None, :], total)


@case(tolerance=1e-4)
def persistent_matmul_of_bf16():
    a, b, c = torch.randn(48, 112).bfloat16(), torch.randn(80, 112).bfloat16(), blank(48, 80)
    persistent_matmul[(4,)](a, b, c, 48, 80, 112, TILE=16)
    return {"c": (c, a.double() @ b.double().T)}


@triton.jit
def split_matmul(A, B, C, m, k, TILE: tl.constexpr):
    span = tl.arange(0, TILE)
    rows = tl.program_id(0) * TILE + span
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(tl.program_id(1) * TILE, k, tl.num_programs(1) * TILE):
        inner = start + span
        a = tl.load(A + rows[:, None] * k + inner[None, :], mask=(rows[:, None] < m) & (inner[None, :] < k), other=0.0)
        b = tl.load(B + inner[:, None] * TILE + span[None, :], mask=inner[:, None] < k, other=0.0)
        total += tl.dot(a, b, input_precision="ieee")
    tl.atomic_add(C + rows[:, None] * TILE + span[None, :], total, mask=rows[:, None] < m)


@case(tolerance=1e-4)
def matmul_split_along_k():
    a, b, c = torch.randn(21, 150), torch.randn(150, 16), torch.ones(21, 16)
    split_matmul[(2, 3)](a, b, c, 21, 150, TILE=16)
    return {"c": (c, 1 + a.double() @ b.double())}


@triton.jit
def described_matmul(a, B, c, n, k, TILE: tl.constexpr):
    b = tl.make_tensor_descriptor(B, shape=[k, n], strides=[n, 1], block_shape=[TILE, TILE])
    row, col = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros([TILE, TILE], tl.float32)
    for inner in range(0, k, TILE):
        total = tl.dot(a.load([row, inner]), b.load([inner, col]), total)
    c.store([row, col], total)


@case("h100", "a100", tolerance=1e-4)
def matmul_through_host_and_device_descriptors():
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8))
    a, b, c = torch.randn(45, 88).half()[:, :72], torch.randn(72, 40).half(), blank(45, 40)
    left, out = (TensorDescriptor.from_tensor(tensor, [32, 32]) for tensor in (a, c))
    described_matmul[(2, 2)](left, b, out, 40, 72, TILE=32)
    return {"c": (c, a.double() @ b.double())}


@triton.jit
def block_matmul(A, B, C, m, n, k, TILE: tl.constexpr):
    row, col = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    left = tl.make_block_ptr(A, (m, k), (k, 1), (row, 0), (TILE, TILE), (1, 0))
    right = tl.make_block_ptr(B, (k, n), (1, k), (0, col), (TILE, TILE), (0, 1))
    total = tl.zeros([TILE, TILE], tl.float32)
    for _ in range(tl.cdiv(k, TILE)):
        a = tl.load(left, boundary_check=(0, 1), padding_option="zero")
        b = tl.load(right, boundary_check=(0, 1), padding_option="zero")
        total = tl.dot(a, b, total)
        left, right = tl.advance(left, (0, TILE)), tl.advance(right, (TILE, 0))
    tl.store(tl.make_block_ptr(C, (m, n), (n, 1), (row, col), (TILE, TILE), (1, 0)), total, boundary_check=(0, 1))


@case(tolerance=1e-4)
def matmul_through_block_pointers():
    a, b, c = torch.randn(27, 53).half(), torch.randn(19, 53).half(), blank(27, 19)
    block_matmul[(2, 2)](a, b, c, 27, 19, 53, TILE=16)
    return {"c": (c, a.double() @ b.double().T)}


# The rest of a transformer


@triton.jit
def softmax(X, Y, pitch, width, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    x = tl.load(X + tl.program_id(0) * pitch + cols, mask=cols < width, other=-float("inf"))
    weights = tl.exp(x - tl.max(x))
    tl.store(Y + tl.program_id(0) * width + cols, weights / tl.sum(weights), mask=cols < width)


@case("h100", "mi300x")
def softmax_of_odd_rows():
    x, y = torch.randn(7, 111)[:, 3:104], blank(7, 101)
    softmax[(7,)](x, y, x.stride(0), 101, BLOCK=128)
    return {"y": (y, x.softmax(1))}


@triton.jit
def rms_norm(X, Gain, Y, width, epsilon, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * width
    squares = tl.zeros([BLOCK], tl.float32)
    for first in range(0, width, BLOCK):
        cols = first + tl.arange(0, BLOCK)
        x = tl.load(X + start + cols, mask=cols < width, other=0.0).to(tl.float32)
        squares += x * x
    scale = tl.rsqrt(tl.sum(squares) / width + epsilon)
    for first in range(0, width, BLOCK):
        cols = first + tl.arange(0, BLOCK)
        x = tl.load(X + start + cols, mask=cols < width).to(tl.float32)
        tl.store(Y + start + cols, x * scale * tl.load(Gain + cols, mask=cols < width), mask=cols < width)


@case(tolerance=8e-3)
def rms_norm_of_bf16_in_two_passes():
    x, gain, y = torch.randn(5, 203).bfloat16(), torch.randn(203), blank(5, 203, dtype=torch.bfloat16)
    rms_norm[(5,)](x, gain, y, 203, 0.25, BLOCK=32)
    return {"y": (y, torch.nn.functional.rms_norm(x.float(), [203], gain, 0.25))}


@triton.jit
def rope(X, Positions, Paired, Halved, heads, HEADS: tl.constexpr, HALF: tl.constexpr):
    token, head, pair = tl.program_id(0), tl.arange(0, HEADS)[:, None], tl.arange(0, HALF)[None, :]
    angle = tl.load(Positions + token) * tl.exp2(pair * (-8.0 / HALF))
    cos, sin = tl.cos(angle), tl.sin(angle)
    start, real = (token * heads + head) * 2 * HALF, head < heads

    even, odd = tl.load(X + start + 2 * pair, mask=real), tl.load(X + start + 2 * pair + 1, mask=real)
    turned = tl.interleave(even * cos - odd * sin, even * sin + odd * cos)
    tl.store(Paired + start + tl.arange(0, 2 * HALF)[None, :], turned, mask=real)

    low, high = tl.load(X + start + pair, mask=real), tl.load(X + start + HALF + pair, mask=real)
    tl.store(Halved + start + pair, low * cos - high * sin, mask=real)
    tl.store(Halved + start + HALF + pair, low * sin + high * cos, mask=real)


@case(tolerance=1e-4)
def rope_interleaved_and_by_halves():
    x, positions, paired, halved = torch.randn(4, 3, 32), ints(5, 0, 17, 2), blank(4, 3, 32), blank(4, 3, 32)
    rope[(4,)](x, positions, paired, halved, 3, HEADS=4, HALF=16)
    turn = torch.exp(1j * positions[:, None, None] * 2 ** (-torch.arange(16) / 2))
    by_pairs, by_halves = torch.complex(x[..., ::2], x[..., 1::2]) * turn, torch.complex(*x.chunk(2, -1)) * turn
    return {
        "interleaved": (paired, torch.view_as_real(by_pairs).flatten(2)),
        "halves": (halved, torch.cat([by_halves.real, by_halves.imag], -1)),
    }


@triton.jit
def store_rows(Out, at, pitch, mask, rows):
    for row in tl.static_range(len(rows)):
        tl.store(Out + row * pitch + at, rows[row], mask=mask)


def by_row(out, expected):
    return {name: (got, want) for got, (name, want) in zip(out, expected.items(), strict=True)}


@triton.jit
def functions(X, Y, Out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(X + at, mask=at < n, other=1.0), tl.load(Y + at, mask=at < n, other=1.0)
    growth = (tl.exp(x), tl.exp2(x), tl.log(y), tl.log2(y), tl.sqrt(y), tl.sqrt_rn(y), tl.rsqrt(y), tl.sigmoid(x))
    shapes = (tl.erf(x), tl.abs(x), tl.floor(x), tl.ceil(x), tl.clamp(x, -0.5, 1.0), tl.minimum(x, y), -x)
    sums = (tl.fma(x, y, y), tl.div_rn(x, y), tl.fdiv(y, x), x % y, tl.where(x > y, x, 0.1 * x))
    casts = (x.to(tl.int32), x.to(tl.float16), x.to(tl.bfloat16), x.to(tl.float64) * 3, x != y)
    calls = (libdevice.tanh(x), libdevice.log1p(y), libdevice.expm1(x), libdevice.atan(x), libdevice.pow(y, x))
    store_rows(Out, at, n, at < n, growth)
    store_rows(Out + 8 * n, at, n, at < n, shapes)
    store_rows(Out + 15 * n, at, n, at < n, sums)
    store_rows(Out + 20 * n, at, n, at < n, casts)
    store_rows(Out + 25 * n, at, n, at < n, calls)


@case("h100", "mi300x")
def math_functions():
    x, y, out = 2 * torch.randn(75), torch.rand(75) + 0.5, blank(30, 75)
    functions[(3,)](x, y, out, 75, BLOCK=32)
    expected = {"exp": x.exp(), "exp2": x.exp2(), "log": y.log(), "log2": y.log2(), "sqrt": y.sqrt()}
    expected |= {"sqrt_rn": y.sqrt(), "rsqrt": y.rsqrt(), "sigmoid": x.sigmoid(), "erf": x.erf(), "abs": x.abs()}
    expected |= {"floor": x.floor(), "ceil": x.ceil(), "clamp": x.clamp(-0.5, 1), "min": x.minimum(y), "negate": -x}
    expected |= {"fma": x * y + y, "div_rn": x / y, "fdiv": y / x, "%": x.fmod(y), "where": x.where(x > y, 0.1 * x)}
    expected |= {"int32": x.trunc(), "fp16": x.half(), "bf16": x.bfloat16(), "fp64": 3 * x, "!=": (x != y).float()}
    expected |= {"tanh": x.tanh(), "log1p": y.log1p(), "expm1": x.expm1(), "atan": x.atan(), "pow": y**x}
    return by_row(out, expected)


# Control flow


@triton.jit
def sieve(X, Out, steps, BLOCK: tl.constexpr):
    span = tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for j in range(steps):
        total += tl.load(X + j * BLOCK + span, mask=j % 2 == 0, other=0.0)
        total += 2 * tl.load(X + j * BLOCK + span, mask=(span + j) % 3 == tl.program_id(0), other=0.0)
        total += 4 * tl.load(X + j * BLOCK + span, mask=(j == 17) | (span * span < j), other=0.0)
    tl.store(Out + tl.program_id(0) * BLOCK + span, total)


@case(tolerance=1e-4)
def masks_that_are_not_affine_in_the_loop():
    x, out = torch.randn(41, 16), blank(2, 16)
    sieve[(2,)](x, out, 41, BLOCK=16)
    program, j, span = torch.arange(2)[:, None, None], torch.arange(41)[:, None], torch.arange(16)
    weights = (j % 2 == 0) + 2 * ((span + j) % 3 == program) + 4 * ((j == 17) | (span * span < j))
    return {"out": (out, (weights * x).sum(1))}


@triton.jit
def walk(Starts, Next, X, Y, Out, BLOCK: tl.constexpr):
    span, node = tl.arange(0, BLOCK), tl.load(Starts + tl.program_id(0))
    if node < 0:
        return
    total, hops = tl.zeros([BLOCK], tl.float32), 0
    while node >= 0:
        if node % 2 == 0:
            total += tl.load(X + node * BLOCK + span)
        elif hops > 1:
            total -= tl.load(Y + node * BLOCK + span)
        else:
            total *= 2
        node = tl.load(Next + node)
        hops += 1
    if hops == 1:
        return
    tl.store(Out + tl.program_id(0) * BLOCK + span, total)


@case("h100", "mi300x")
def while_with_branches_and_early_returns():
    starts, links = ints(0, -1, 6, 3, 4, -1, 2), ints(3, 6, 0, 4, 5, 1, -1)
    x, y, out, expected = torch.randn(7, 8), torch.randn(7, 8), blank(7, 8), blank(7, 8)
    walk[(7,)](starts, links, x, y, out, BLOCK=8)
    for program, node in enumerate(starts.tolist()):
        total, hops = torch.zeros(8), 0
        while node >= 0:
            total = total + x[node] if node % 2 == 0 else total - y[node] if hops > 1 else 2 * total
            node, hops = links[node], hops + 1
        if hops > 1:
            expected[program] = total
    return {"out": (out, expected)}


@triton.jit
def halve_until_small(X, Out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at)
    while tl.max(x) > 1:
        x *= 0.5
        tl.store(Out + at, x, mask=x > 0)


@case(floats_steer=True)
def floats_that_steer_a_loop_and_a_mask():
    x, out = torch.randn(3, 16) * torch.tensor([[100], [0.1], [5]]), blank(3, 16)
    halve_until_small[(3,)](x, out, BLOCK=16)
    halvings = x.amax(1, keepdim=True).log2().ceil()
    return {"out": (out, torch.where((halvings > 0) & (x > 0), x / 2**halvings, blank(3, 16)))}


# Atomics. No expectation depends on the order in which programs run.


@triton.jit
def tally(Keys, Values, Sums, Highs, Lows, Bits, Slots, Old, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key, value = tl.load(Keys + at, mask=at < n, other=0), tl.load(Values + at, mask=at < n, other=0)
    tl.atomic_add(Sums + key, value, mask=at < n)
    tl.atomic_max(Highs + key, value, mask=at < n)
    tl.atomic_min(Lows + key, value, mask=at < n)
    tl.atomic_or(Bits, 1 << tl.program_id(0))
    tl.atomic_xor(Bits + 1, 3 << tl.program_id(0))
    tl.atomic_and(Bits + 2, ~(1 << tl.program_id(0)))
    tl.store(Old + at, tl.atomic_xchg(Slots + at, value, mask=at < n), mask=at < n)


@case()  # Triton 3.6 cannot compile this exchange for AMD
def atomics_with_colliding_addresses():
    keys, values = torch.randint(20, (90,)), torch.randint(-99, 99, (90,), dtype=torch.int32)
    zeros, bits, slots, old = torch.zeros(20).int(), ints(0, 0, 255), torch.arange(90).int(), blank(90).int()
    sums, highs, lows = zeros.clone(), zeros.clone(), zeros.clone()
    tally[(3,)](keys, values, sums, highs, lows, bits, slots, old, 90, BLOCK=32)
    return {
        "add": (sums, zeros.scatter_reduce(0, keys, values, "sum")),
        "max": (highs, zeros.scatter_reduce(0, keys, values, "amax")),
        "min": (lows, zeros.scatter_reduce(0, keys, values, "amin")),
        "or, xor, and": (bits, ints(7, 3 ^ 6 ^ 12, 248)),
        "exchanged": (slots, values),
        "returned": (old, torch.arange(90)),
    }


@triton.jit
def column_max(X, Out, BLOCK: tl.constexpr):
    span = tl.arange(0, BLOCK)
    tl.atomic_max(Out + span, tl.load(X + tl.program_id(0) * BLOCK + span))


@case(floats_steer=True)  # Triton splits it into two integer atomics, masked by the sign
def atomic_max_of_floats():
    x, out = torch.randn(3, 32) - 0.5, torch.full((32,), -math.inf)
    column_max[(3,)](x, out, BLOCK=32)
    return {"out": (out, x.amax(0))}


@triton.jit
def locked_sum(X, Lock, Total, BLOCK: tl.constexpr):
    span = tl.arange(0, BLOCK)
    x = tl.load(X + tl.program_id(0) * BLOCK + span)
    while tl.atomic_cas(Lock, 0, 1) == 1:
        pass
    tl.store(Total + span, tl.load(Total + span) + x)
    tl.debug_barrier()
    tl.atomic_xchg(Lock, 0)


@case()
def spin_lock():
    """The counts are those of a lock that nobody has to wait for."""
    x, lock, total = torch.randn(6, 16), ints(0), torch.zeros(16)
    locked_sum[(6,)](x, lock, total, BLOCK=16)
    return {"total": (total, x.sum(0)), "lock": (lock, ints(0))}


@triton.jit
def last_one_sums(X, Tickets, Parts, Out, BLOCK: tl.constexpr):
    span = tl.arange(0, BLOCK)
    job = tl.atomic_add(Tickets, 1)
    tl.store(Parts + job, tl.sum(tl.load(X + job * BLOCK + span, mask=span <= 3 * job, other=0.0)))
    if tl.atomic_add(Tickets + 1, 1) == tl.num_programs(0) - 1:
        tl.store(Out, tl.sum(tl.load(Parts + span, mask=span < tl.num_programs(0), other=0.0)))


@case()
def tickets_that_choose_the_work():
    x, tickets, parts, out = torch.randn(5, 16), ints(0, 0), blank(5), blank(1)
    last_one_sums[(5,)](x, tickets, parts, out, BLOCK=16)
    sums = (x * (torch.arange(16) <= 3 * torch.arange(5)[:, None])).sum(1)
    return {"parts": (parts, sums), "out": (out, sums.sum(0, keepdim=True)), "tickets": (tickets, ints(5, 5))}


# Scans, reductions and rearrangements


@triton.jit
def compose(gain, offset, next_gain, next_offset):
    return gain * next_gain, offset * next_gain + next_offset


@triton.jit
def scans(X, Gain, Out, ROWS: tl.constexpr, COLS: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * COLS + tl.arange(0, COLS)[None, :]
    x, gain = tl.load(X + at), tl.load(Gain + at)
    _, state = tl.associative_scan((gain, x), 1, compose)
    rows = (tl.cumsum(x, 0), tl.cumsum(x, 1, reverse=True), tl.cumprod(gain, 1), state)
    store_rows(Out, at, ROWS * COLS, at >= 0, rows)


@case()
def scans_along_either_axis():
    x, gain, out = torch.randn(4, 16), torch.rand(4, 16), blank(4, 4, 16)
    scans[(1,)](x, gain, out, ROWS=4, COLS=16)
    state = x.clone()
    for col in range(1, 16):
        state[:, col] += gain[:, col] * state[:, col - 1]
    backward = x.flip(1).cumsum(1).flip(1)
    return by_row(out, {"down": x.cumsum(0), "backward": backward, "product": gain.cumprod(1), "recurrence": state})


@triton.jit
def compact(Keep, X, Out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    keep = tl.load(Keep + at)
    place = tl.cumsum(keep.to(tl.int32), 0) - 1
    tl.store(Out + tl.program_id(0) * BLOCK + place, tl.load(X + at, mask=keep), mask=keep)


@case()
def a_scan_of_booleans_that_gives_addresses():
    keep, x, out, expected = torch.rand(3, 32) < 0.4, torch.randn(3, 32), blank(3, 32), blank(3, 32)
    compact[(3,)](keep, x, out, BLOCK=32)
    for row in range(3):
        expected[row, : keep[row].sum()] = x[row, keep[row]]
    return {"out": (out, expected)}


@triton.jit
def order(X, Ranks, Places, Out, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.arange(0, ROWS)
    at = rows[:, None] * COLS + tl.arange(0, COLS)[None, :]
    x = tl.load(X + at)
    tl.store(Places + rows, tl.argmax(x, 1))
    tl.store(Places + ROWS + rows, tl.argmin(x, 1))
    moved = (tl.sort(x), tl.flip(x, 1), tl.gather(x, tl.load(Ranks + at), 1))
    store_rows(Out, at, ROWS * COLS, at >= 0, moved)


@case()
def argmax_with_ties_sort_flip_and_gather():
    x, ranks = torch.randint(-2, 3, (4, 8)).float(), torch.randint(8, (4, 8))
    places, out = blank(2, 4, dtype=torch.int32), blank(3, 4, 8)
    order[(1,)](x, ranks.int(), places, out, ROWS=4, COLS=8)
    moved = {"sort": x.sort().values, "flip": x.flip(1), "gather": x.gather(1, ranks)}
    return by_row(places, {"argmax": x.argmax(1), "argmin": x.argmin(1)}) | by_row(out, moved)


@triton.jit
def shuffle(X, Out):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(X + at)
    even, odd = tl.split(x.reshape(32, 2))
    turned = tl.trans((X + at).reshape(4, 16))  # pointers and masks change shape too
    rows = (
        tl.join(odd, even).reshape(64),
        tl.permute(x.reshape(2, 4, 8), (2, 0, 1)).reshape(64),
        tl.load(turned, mask=tl.trans((at % 64 < 37).reshape(4, 16)), other=9.0).reshape(64),
    )
    store_rows(Out, at, 128, at >= 0, rows)


@case()
def join_split_reshape_and_transpose():
    x, out = torch.randn(2, 64), blank(3, 2, 64)
    shuffle[(2,)](x, out)
    expected = {
        "swapped": x.view(2, 32, 2).flip(2),
        "permuted": x.view(2, 2, 4, 8).permute(0, 3, 1, 2),
        "loaded": x.where(torch.arange(64) < 37, 9).view(2, 4, 16).mT,
    }
    return by_row(out, {name: tensor.flatten(1) for name, tensor in expected.items()})


# Addresses


@triton.jit
def paged_sum(Cache, Table, Lengths, Out, pages, PAGE: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr):
    seq, dims = tl.program_id(0), tl.arange(0, 16)
    length, total = tl.load(Lengths + seq), tl.zeros([16], tl.float32)
    for first in range(0, length, TILE):
        tokens = first + tl.arange(0, TILE)
        page = tl.load(Table + seq * pages + tokens // PAGE, mask=tokens < length, other=0)
        at = (page * PAGE + tokens % PAGE)[:, None] * WIDTH + dims[None, :]
        tile = tl.load(Cache + at, mask=(tokens < length)[:, None] & (dims < WIDTH)[None, :], other=0.0)
        total += tl.sum(tile.to(tl.float32), 0)
    tl.store(Out + seq * WIDTH + dims, total, mask=dims < WIDTH)


@case("h100", "mi300x", tolerance=1e-4)
def paged_gather_with_shared_pages():
    cache, lengths, out = torch.randn(30, 4, 11).half(), ints(93, 0, 41, 1, 96), blank(5, 11)
    table = torch.randint(30, (5, 24), dtype=torch.int32)
    table[:, :6] = ints(7, 7, 8, 2, 29, 7)
    paged_sum[(5,)](cache, table, lengths, out, 24, PAGE=4, TILE=8, WIDTH=11)
    sums = [cache[pages].flatten(0, 1)[:length].double().sum(0) for pages, length in zip(table, lengths, strict=True)]
    return {"out": (out, torch.stack(sums))}


@triton.jit
def add(A, B, Out, step_a, step_b, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + at, tl.load(A + at * step_a, mask=at < n) + tl.load(B + at * step_b, mask=at < n), mask=at < n)


@case()
def aliased_arguments_over_two_launches():
    x = torch.randn(100)
    before = x.clone()
    add[(2,)](x, x, x, 1, 1, 45, BLOCK=32)
    add[(2,)](x, x[52:], x[52:], 1, 1, 45, BLOCK=32)
    return {"x": (x, torch.cat([2 * before[:45], before[45:52], 2 * before[:45] + before[52:97], before[97:]]))}


@case()
def negative_zero_and_wide_strides():
    x, out = torch.randn(600), blank(2, 48)
    add[(2,)](x[596:], x[4:], out[0], -3, 11, 45, BLOCK=32)
    add[(2,)](x[60:], x[8:], out[1], -1, 0, 45, BLOCK=32)
    at = torch.arange(45)
    expected = {"-3 and 11": x[596 - 3 * at] + x[4 + 11 * at], "-1 and 0": x[60 - at] + x[8]}
    return by_row(out[:, :45], expected)


@triton.jit
def choose_source(A, B, Out, steps, BLOCK: tl.constexpr):
    span = tl.arange(0, BLOCK)
    source, other = A, B
    total = tl.load(tl.where(span % 4 == 0, A + span, B + span))
    for step in range(steps + tl.program_id(0)):
        total += tl.load(source + step * BLOCK + span)
        source, other = other, source
    tl.store(Out + tl.program_id(0) * BLOCK + span, total)


@case()
def pointers_that_may_be_of_either_argument():
    a, b, out = torch.randn(6, 16), torch.randn(6, 16), blank(2, 16)
    choose_source[(2,)](a, b, out, 5, BLOCK=16)
    five = a[0].where(torch.arange(16) % 4 == 0, b[0]) + a[0:5:2].sum(0) + b[1:5:2].sum(0)
    return {"out": (out, torch.stack([five, five + b[5]]))}


# Integers


@triton.jit
def integers(X, Y, Out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    x, y = tl.load(X + at), tl.load(Y + at)
    ux, uy, shift = x.to(tl.uint32), y.to(tl.uint32), y & 31
    signed = (x + x, x * y, x // y, x % y, x << shift, x >> shift, tl.abs(y), x ^ ~y, x.to(tl.int64) * y)
    unsigned = (ux // uy, ux % uy, ux >> shift.to(tl.uint32), ux < uy, tl.maximum(ux, uy), tl.umulhi(ux, uy))
    narrow = (x.to(tl.int8), x.to(tl.uint8), x.to(tl.int16) * y.to(tl.int16), ux.to(tl.float32))
    store_rows(Out, at, BLOCK, at >= 0, signed)
    store_rows(Out + 9 * BLOCK, at, BLOCK, at >= 0, unsigned)
    store_rows(Out + 15 * BLOCK, at, BLOCK, at >= 0, narrow)


@case("h100", "mi300x")
def integers_wrap_truncate_and_shift():
    x = ints(2**31 - 1, -(2**31), -7, 7, -7, 0, -1, 123456789, -987654321, 65537, 255, 128, -129, 40000, 5, -5)
    y = ints(2, 3, 2, -2, -2, 5, 31, 1000, -77777, 65537, 1, -1, 16, 40000, 2**31 - 1, -(2**30))
    out = blank(19, 16, dtype=torch.int64)
    integers[(1,)](x, y, out, BLOCK=16)
    ux, uy, shift = x.long() % 2**32, y.long() % 2**32, y & 31
    high = torch.tensor([a * b >> 32 for a, b in zip(ux.tolist(), uy.tolist(), strict=True)])
    expected = {"+": x + x, "*": x * y, "//": x.div(y, rounding_mode="trunc"), "%": x.fmod(y), "<<": x << shift}
    expected |= {">>": x >> shift, "abs": y.abs(), "^~": x ^ ~y, "wide *": x.long() * y}
    expected |= {"u//": ux // uy, "u%": ux % uy, "u>>": ux >> shift, "u<": ux < uy, "umax": ux.maximum(uy), "hi": high}
    expected |= {"int8": x.char(), "uint8": x.byte(), "int16": x.short() * y.short(), "float": ux.float().long()}
    return by_row(out, expected)


@triton.jit
def noise(Bits, Uniform, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Bits + at, tl.randint(seed, at))
    tl.store(Uniform + at, tl.rand(seed, at))


def philox(seed, counter):
    """The first word of Philox 4x32, of ten rounds."""
    words, key = (counter, 0, 0, 0), (seed % 2**32, seed >> 32)
    for _ in range(10):
        (high0, low0), (high2, low2) = divmod(0xD2511F53 * words[0], 2**32), divmod(0xCD9E8D57 * words[2], 2**32)
        words = high2 ^ words[1] ^ key[0], low2, high0 ^ words[3] ^ key[1], low0
        key = (key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32
    return words[0]


@case()
def random_numbers():
    seed, bits, uniform = 2**40 + 12345, blank(64, dtype=torch.int32), blank(64)
    noise[(2,)](bits, uniform, seed, BLOCK=32)
    words = torch.tensor([philox(seed, counter) for counter in range(64)]).int()
    return {"bits": (bits, words), "uniform": (uniform, words.abs() / 2**31)}
