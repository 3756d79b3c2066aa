import ml_dtypes
import numpy as np
import pytest

import kernels_ref
from kernels_ref import quantize
from perfsim import load_chip, simulate

NARROW = ["int8", "fp8-e5m2", "mxfp4", "nvfp4"]
VALUES = (np.random.default_rng(0).standard_normal((40, 70)) * np.logspace(-1, 2, 40)[:, None]).astype(np.float32)


def padded(*values):
    return np.array([*values, *[0] * (32 - len(values))], np.float32)


def test_mxfp4_has_a_power_of_two_for_32_values_and_saturates():
    found = quantize(np.append(padded(31, 20.1, 10, 7, 3, 1, 0.9, -5), padded(0.1)), "mxfp4")
    assert found.tolist() == np.append(padded(24, 24, 8, 8, 4, 0, 0, -4), padded(6 / 64)).tolist()


def test_nvfp4_has_an_e4m3_scale_for_16_values():
    values = padded(10, 5, 0.9, *[0] * 13, 0.03)  # 10 / 6 rounds to 1.625, and 0.005 to 10 / 2048
    assert quantize(values, "nvfp4").tolist() == padded(9.75, 4.875, 0.8125, *[0] * 13, 60 / 2048).tolist()


def test_int8_has_a_scale_for_each_row():
    assert quantize(np.array([[254, 3.1, -101.1], [0, 0, 0]]), "int8").tolist() == [[254, 4, -102], [0, 0, 0]]


def test_e5m2_rounds_as_ml_dtypes_does_and_saturates():
    assert (quantize(VALUES, "e5m2") == VALUES.astype(ml_dtypes.float8_e5m2)).all()
    assert quantize(np.array([1e6]), "fp8-e5m2") == 57344


@pytest.mark.parametrize("format", NARROW)
def test_rounding_a_tile_again_changes_nothing_and_nan_stays(format):
    rounded = quantize(VALUES, format)
    np.testing.assert_allclose(quantize(rounded[3:9], format), rounded[3:9], rtol=2e-7)
    assert np.isnan(quantize(np.array([np.nan, 1]), format)).tolist() == [True, False]


@pytest.mark.parametrize(("format", "a_row"), [("int8", 132), ("fp8-e5m2", 128), ("mxfp4", 68), ("nvfp4", 72)])
def test_scales_count_in_the_bytes(format, a_row):
    result = simulate("flash", "b200", {"batch": 2, "seq_kv": 1000, "kv_dtype": format}, model="llama-3-8b")
    assert result.read_bytes("dram", "k") == result.compulsory_bytes["v"] == 2 * 8 * 1000 * a_row
    assert result.model["kv_cache_bytes"] == 32 * result.read_bytes("requested", "k", "v")


@pytest.mark.parametrize("format", NARROW)
@pytest.mark.parametrize("field", ["dtype", "kv_dtype"])
def test_the_rounding_shows_in_the_output(format, field):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 40, 64)).astype(np.float32)
    run = kernels_ref.execute("flash", {field: format}, inputs={"q": q, "k": k, "v": v}, check=True)
    gap = np.abs(run.output.astype(np.float32) - kernels_ref.attention(q, k, v)).max()
    assert run.check.passed and 1e-3 < gap < 1


@pytest.mark.parametrize(
    ("chip", "format", "times"),
    [
        ("a100", "int8", 2),
        ("h100", "fp8-e5m2", 2),
        ("h100", "nvfp4", 1),
        ("b200", "mxfp4", 4),
        ("b300", "nvfp4", 6),
        ("b300", "int8", 0.07),
        ("mi355x", "mxfp4", 4),
        ("mi355x", "nvfp4", 1),
        ("wormhole-n150", "int8", 1),
    ],
)
def test_matrix_rates_against_16_bits(chip, format, times):
    assert load_chip(chip).peak_flops(format) / load_chip(chip).peak_flops() == pytest.approx(times, rel=0.01)


@pytest.mark.parametrize(("chip", "pays"), [("mi355x", False), ("mi300x", True)])
def test_a_chip_with_no_such_unit_pays_for_the_conversion(chip, pays):
    def vector_cycles(dtype):
        config = {"tile_q": 64, "tile_kv": 64, "splits": 1}
        result = simulate("flash", chip, {"seq_q": 64, "seq_kv": "8k", "dtype": dtype}, config, profile="datasheet")
        return result.utilization["vector"] * result.time_us * result.clock_mhz

    # V is widened on both, as the weights are 16 bits. Q and K are too where no unit takes them.
    each = (vector_cycles("mxfp4") - vector_cycles("bf16")) * load_chip(chip).cores / (128 * 64 * 128 * 1.5 / 64)
    assert each == pytest.approx(3 if pays else 1, rel=0.15)
