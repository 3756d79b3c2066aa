"""`return_lse`, against a float64 log-sum-exp that is written here."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from scipy.special import logsumexp

import kernels_ref
from kernels_ref import Items, Kernel, Launch, Plan, Refusal, Task, attention, execute

DECODE, PREFILL = (2, 8, 1, 1, 400), (1, 4, 2, 150, 150)
FP8 = ml_dtypes.float8_e4m3fn
slow = partial(pytest.param, marks=pytest.mark.slow)


def drawn(batch, heads_q, heads_kv, queries, keys, width=128, dtype=ml_dtypes.bfloat16):
    shapes = [(batch, heads_q, queries, width), *[(batch, heads_kv, keys, width)] * 2]
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def expected(q, k, causal=False, window=None, softcap=None, sinks=None, lengths=None, indices=None, **_):
    q, k = q.astype("f8"), k.astype("f8").repeat(q.shape[1] // k.shape[1], axis=1)
    scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    end = np.reshape(k.shape[2] if lengths is None else lengths, (-1, 1, 1, 1))
    end = end - q.shape[2] + 1 + np.arange(q.shape[2])[:, None] if causal else end
    keys = np.arange(k.shape[2])
    seen = (keys < end) & (keys >= end - (window or len(keys)))
    if indices is not None:
        seen = seen & (indices[:, None, :, :, None] == keys).any(axis=3)
    lse = logsumexp(np.where(seen, scores, -np.inf), axis=3)
    return lse if sinks is None else np.logaddexp(lse, sinks[:, None])


@pytest.mark.parametrize(
    ("kernel", "shape", "options"),
    [
        ("flash", PREFILL, {"causal": True, "window": 40, "softcap": 2.0}),
        ("flash", (1, 2, 2, 90, 30), {"causal": True}),
        ("flash", (1, 2, 2, 90, 30), {"causal": True, "sinks": np.array([3.0, 200.0])}),
        ("flash", DECODE, {"lengths": [0, 333]}),
        ("flash", DECODE, {"indices": np.array([[[5, 399, -1]], [[-1, -1, -1]]])}),
        *[
            ("flash", (*DECODE, 128, dtype), {"sinks": np.arange(8.0), "config": {"splits": 3, "reduce": how}})
            for how in ("flat", "tree", "serial")
            for dtype in (np.float16, FP8)
        ],
        ("unfused", PREFILL, {"causal": True, "softcap": 2.0, "config": {"slice_q": 64}}),
        slow("unfused", (1, 1, 1, 1, 70_000, 8), {}),
        ("moa-decode", DECODE, {"config": {"splits": 1}}),
        ("moa-decode", DECODE, {"config": {"splits": 3}}),
        ("moa-decode", (*DECODE, 128, FP8), {"config": {"splits": 1}}),
        ("moa-decode", (*DECODE, 128, FP8), {"config": {"splits": 3}}),
        ("tt-decode", DECODE, {}),
        slow("tt-prefill", PREFILL, {"causal": True}),
        ("fa2", DECODE, {"config": {"splits": 3}}),
        slow("fa2", DECODE, {"config": {"stack": "vllm"}}),
        ("fa3", (*PREFILL, 128, FP8), {"causal": True, "sinks": np.arange(4.0)}),
        ("fa4", PREFILL, {"causal": True}),
        slow("fa4", (*PREFILL, 128, FP8), {}),
        ("trtllm-gen", DECODE, {"sinks": np.arange(8.0)}),
        slow("trtllm-gen", (1, 128, 1, 1, 150, 576), {"latent": True, "head_dim_v": 512}),
        ("flashinfer", DECODE, {"lengths": [400, 9]}),
        slow("flashmla", (2, 16, 1, 1, 300, 576), {"latent": True, "head_dim_v": 512}),
        slow("moonmath", (1, 2, 2, 600, 600), {}),
        slow("aiter-v3", PREFILL, {"causal": True}),
        ("amd-decode", DECODE, {}),
        slow("amd-decode", (*DECODE, 128, FP8), {}),
    ],
)
def test_the_lse_is_right_and_changes_no_output(kernel, shape, options):
    q, k, v = drawn(*shape)
    v = None if options.get("latent") else v
    out, lse = attention(q, k, v, kernel=kernel, return_lse=True, **options)
    assert (lse.shape, lse.dtype) == (q.shape[:3], np.float32)
    # Those two round their scores or their partial sums to bf16.
    tolerance = 0.02 if kernel in ("unfused", "tt-decode") else 1e-3
    np.testing.assert_allclose(lse, expected(q, k, **options), atol=tolerance, rtol=0)
    np.testing.assert_array_equal(out.astype("f4"), attention(q, k, v, kernel=kernel, **options).astype("f4"))


def test_it_is_by_head_in_any_layout_and_as_long_as_the_queries():
    q, k, v = drawn(2, 4, 2, 9, 20, 16, np.float64)
    turned = [x.swapaxes(1, 2) for x in (q, k, v)]
    _, lse = attention(*turned, layout="bshd", lengths_q=[7, 3], return_lse=True)
    real = np.arange(9) < np.array([7, 3])[:, None, None]
    np.testing.assert_allclose(lse, np.where(real, expected(q, k), -np.inf), rtol=1e-13)


def test_halves_merge_by_their_lse():
    q, k, v = drawn(1, 2, 2, 5, 64, 16, np.float64)
    (a, x), (b, y) = (attention(q, k[:, :, at], v[:, :, at], return_lse=True) for at in (slice(20), slice(20, 64)))
    share = np.exp(x - np.logaddexp(x, y))[..., None]
    np.testing.assert_allclose(a * share + b * (1 - share), attention(q, k, v), atol=1e-13)


def test_a_kernel_without_statistics_refuses():
    def body(core, q, out):
        core.store(out, core.load(q))

    def plan(problem, config, chip):
        return Plan([Launch("copy", Items.grid([Task(body, q=problem.q.at(), out=problem.out.at())], 1, 1))])

    with pytest.raises(Refusal, match="copy has no log-sum-exp"):
        attention(*drawn(1, 1, 1, 2, 2), kernel=Kernel("copy", plan), return_lse=True)
    with pytest.raises(Refusal, match="not top-k on numpy"):
        kernels_ref.execute("top-k", return_lse=True)
    with pytest.raises(Refusal, match="not moa-decode on"):
        execute("moa-decode", backend=next(iter(kernels_ref.load_kernel("moa-decode").backends)), return_lse=True)
