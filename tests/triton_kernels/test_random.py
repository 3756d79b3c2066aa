"""Random kernels give the interpreter's outputs, and the bytes and FLOPs of a brute-force count."""

import numpy as np
import pytest
from triton_kernels import oracle

import perfsim

pytest.importorskip("torch")
pytest.importorskip("triton")

from triton_kernels.random_kernels import Writer, launch, run

pytestmark = pytest.mark.slow

SEEDS = 100
QUICK_SEEDS = 20


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.thorough) if seed >= QUICK_SEEDS else seed for seed in range(SEEDS)]
)
def test_a_random_kernel(seed, tmp_path):
    path = tmp_path / "random_kernel.py"
    path.write_text(Writer(seed).source())
    print(path.read_text())  # shown if the test fails
    expected, counts = oracle.ask(run, path, seed)

    with perfsim.capture("h100") as launches:
        outputs = run(path, seed)
    for name, output in outputs.items():
        np.testing.assert_allclose(output, expected[name], rtol=1e-3, atol=1e-3, equal_nan=False, err_msg=name)
    oracle.assert_same_counts(launches, counts)

    with perfsim.capture("h100", values=False) as launches:
        launch(path, seed)
    oracle.assert_same_counts(launches, counts)
