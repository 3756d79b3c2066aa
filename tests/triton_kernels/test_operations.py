"""Each of Triton's operations gives PyTorch's output, and the bytes and FLOPs of a brute-force count."""

import numpy as np
import pytest
from triton_kernels import oracle

import perfsim

pytest.importorskip("torch")
triton = pytest.importorskip("triton")

from triton_kernels.operations import CASES, launch, run  # noqa: E402

pytestmark = pytest.mark.slow

RUNS = [(name, chip) for name, case in CASES.items() for chip in case.chips]


@pytest.fixture(autouse=True)
def _skip_what_triton_has_dropped(request):
    dropped = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)
    if dropped and "block_pointers" in request.node.name:
        pytest.skip("Triton 3.9 has no block pointers")


def assert_outputs_match(name, outputs):
    tolerance = CASES[name].tolerance
    for label, (got, want) in outputs.items():
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=label, equal_nan=False)
        else:
            np.testing.assert_array_equal(got, want, err_msg=label)


@pytest.mark.parametrize("name", CASES)
def test_the_oracle_gives_pytorchs_output(name):
    assert_outputs_match(name, oracle.ask(run, name)[0])


def test_the_oracle_counts_as_one_would_on_paper():
    _, (count,) = oracle.ask(run, "persistent_matmul_of_bf16")
    tiles = 3 * 5 * 7  # of each operand: 16 rows of one sector
    sizes = {("A", "read"): tiles * 16 * 32, ("B", "read"): tiles * 16 * 32, ("C", "write"): 48 * 80 * 4}
    assert count.moved == {(level, *key): size for key, size in sizes.items() for level in ("requested", "sectors")}
    assert count.flops == 2 * 48 * 80 * 112

    _, (_, count) = oracle.ask(run, "negative_zero_and_wide_strides")
    assert count.moved["requested", "A", "read"] == count.moved["requested", "B", "read"] == 45 * 4
    assert count.moved["sectors", "A", "read"] == (5 + 2) * 32  # floats 60 down to 29, then 28 down to 16
    assert count.moved["sectors", "B", "read"] == 2 * 32  # one float, for each of two programs


@pytest.mark.parametrize(("name", "chip"), RUNS)
def test_outputs_and_counts(name, chip):
    with perfsim.capture(chip) as launches:
        outputs = run(name)
    assert_outputs_match(name, outputs)
    oracle.assert_same_counts(launches, oracle.ask(run, name)[1])


@pytest.mark.parametrize(("name", "chip"), [(name, chip) for name, chip in RUNS if not CASES[name].floats_steer])
def test_counts_need_no_values(name, chip):
    with perfsim.capture(chip, values=False) as launches:
        launch(name)
    oracle.assert_same_counts(launches, oracle.ask(run, name)[1])
