import math
import struct
from fractions import Fraction

import numpy as np
import pytest

from kernels_ref import quantize
from kernels_ref.ir.formats import FORMATS


@pytest.mark.parametrize(
    ("value", "rtne", "rtna", "rtz"),
    [
        (1 + 2**-8, 1, 1 + 2**-7, 1),
        (1 + 3 * 2**-8, 1 + 2**-6, 1 + 2**-6, 1 + 2**-7),
        (-1 - 2**-8, -1, -1 - 2**-7, -1),
        (1 + 2**-7 - 2**-20, 1 + 2**-7, 1 + 2**-7, 1),
        (math.inf, math.inf, math.inf, math.inf),
    ],
)
def test_bf16_rounding_modes(value, rtne, rtna, rtz):
    assert [quantize(np.array([value]), "bf16", mode)[0] for mode in ("rtne", "rtna", "rtz")] == [rtne, rtna, rtz]


@pytest.mark.parametrize("mode", ["rtne", "rtna", "rtz"])
def test_a_nan_stays_one(mode):
    payloads = np.array([0x7F800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    assert np.isnan(quantize(payloads, "bf16", mode)).all()


def test_fp8_rounds_to_even_and_saturates():
    assert quantize(np.array([17, 19, 1e9, -500, 2**-10, 2**-9]), "fp8").tolist() == [16, 20, 448, -448, 0, 2**-9]


def by_the_rule(block, digits):
    """One block, value by value, in exact arithmetic."""
    fields = [struct.unpack("I", struct.pack("f", value))[0] for value in block]
    shared = max(bits >> 23 & 255 for bits in fields)
    for bits in fields:
        exponent = bits >> 23 & 255
        aligned = (bits & 0x7FFFFF | 1 << 23) >> (shared - exponent) if exponent else 0
        magnitude = min(round(Fraction(aligned, 2 ** (24 - digits))), 2**digits - 1)
        yield (-1) ** (bits >> 31) * magnitude * 2.0 ** (shared - 127 - (digits - 1))


@pytest.mark.parametrize(("format", "digits"), [("bfp8", 7), ("bfp4", 3)])
def test_block_floats_share_an_exponent_among_16(format, digits):
    random = np.random.default_rng(0)
    values = (random.standard_normal((20, 40)) * 2.0 ** random.integers(-6, 6, (20, 40))).astype(np.float32)
    expected = [[v for start in (0, 16, 32) for v in by_the_rule(row[start : start + 16], digits)] for row in values]
    assert quantize(values, format).tolist() == expected


def test_a_block_float_clamps_where_rounding_up_would_overflow():
    assert quantize(np.array([1.999, 0.001]), "bfp8").tolist() == [127 / 64, 0]


def test_tile_sizes():
    assert [FORMATS[name].bytes(32, 32) for name in ("fp32", "bf16", "fp8", "bfp8", "bfp4")] == [
        4096,
        2048,
        1024,
        1088,
        576,
    ]
