import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from calls import checked_output

import hwspecs
from hwspecs._catalog import load_chip
from kernels_ref import InputError, Refusal, attention, execute, load_kernel, moa
from kernels_ref._kernels.moa import build
from kernels_ref._kernels.moa.evidence import exactness, lane_strides, sequential_reference
from kernels_ref.interface import prepare
from kernels_ref.ir import count

KERNEL = load_kernel("moa-decode")
CHIPS = sorted(path.stem for path in Path(hwspecs.__file__).parent.glob("chips/*.toml"))
AWKWARD = [
    {"seq_kv": 1},
    {"heads_q": 6, "heads_kv": 2, "seq_kv": "301|0|7", "head_dim": 40, "head_dim_v": 24},
    {"heads_q": 4, "heads_kv": 1, "seq_kv": "300|70", "page_size": 16, "shared_prefix": 33, "kv_append": True},
    {"heads_q": 2, "seq_kv": "300|20", "window": 50, "causal": True, "layout": "bshd", "kv_append": True},
    {"heads_q": 5, "heads_kv": 1, "seq_kv": 200, "head_dim": 72, "head_dim_v": 64, "latent": True, "scale": 0.3},
    {"heads_q": 2, "seq_q": "1|0", "seq_kv": 150, "dtype": "bf16", "kv_dtype": "fp8"},
    {"batch": 2, "seq_kv": 0},
    {"seq_q": 0, "seq_kv": 9},
]
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


@pytest.fixture(scope="module", autouse=True)
def default_build(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PERFSIM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        for name in ("PERFSIM_CC", "CC", "PERFSIM_CFLAGS"):
            patch.delenv(name, raising=False)
        yield


def planned(workload, config=None, chip="a100"):
    return prepare(KERNEL, load_chip(chip), workload, config)


def counted(workload, config=None, chip="a100"):
    s = planned(workload, config, chip)
    return count(*s.launches, chip=s.chip)


def normal(*shapes):
    random = np.random.default_rng(1)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("workload", [*AWKWARD, {"seq_kv": 99, "softcap": 0.5}, {"seq_kv": 99, "dtype": "fp64"}])
@pytest.mark.parametrize(
    "config", [{}, {"pack_gqa": False, "scores": "dram"}, {"splits": 3, "tile_kv": 16, "tile_q": 2, "scores": "dram"}]
)
def test_it_matches_the_oracle_and_folds(workload, config):
    s = planned(workload, config)
    checked_output(s)
    assert planned(workload, s.config).config == s.config


def test_it_matches_torch():
    torch = pytest.importorskip("torch")
    q, k, v = normal((2, 8, 1, 64), (2, 2, 333, 64), (2, 2, 333, 48))
    expected = torch.nn.functional.scaled_dot_product_attention(*map(torch.tensor, (q, k, v)), enable_gqa=True)
    np.testing.assert_allclose(attention(q, k, v, kernel="moa-decode"), expected.numpy(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("chip", CHIPS)
def test_it_runs_on_every_chip(chip):
    assert execute(KERNEL, AWKWARD[1], config={"splits": 2}, hardware=chip, check=True).check.passed
    wide = {"heads_q": 128, "heads_kv": 1, "head_dim": 576, "head_dim_v": 512, "latent": True, "seq_kv": "32k"}
    assert counted(wide, chip=chip).written["out"] == 128 * 512 * 4


@pytest.mark.parametrize(
    ("n", "d_k", "d_v", "expected"), [(8, 4, 4, 288), (4096, 64, 64, 2_097_664), (1001, 40, 24, 256_512)]
)
@pytest.mark.parametrize("chip", ["a100", "wormhole-n150"])
def test_one_head_moves_the_papers_bytes_and_nothing_else(n, d_k, d_v, expected, chip):
    counts = counted({"seq_kv": n, "head_dim": d_k, "head_dim_v": d_v}, chip=chip)
    assert counts.read == {"q": 4 * d_k, "k": 4 * n * d_k, "v": 4 * n * d_v}
    assert counts.written == {"out": 4 * d_v}
    assert counts.read.total() + counts.written.total() == expected


def test_scores_spill_to_a_tensor_of_their_own_once_they_do_not_fit():
    fitting = (163 * 1024 - 2 * 128 * 64 * 4) // 4  # what two buffers of K leave of an A100's shared memory
    on_chip = planned({"seq_kv": fitting, "head_dim": 64})
    assert on_chip.config["scores"] == "l1"
    assert on_chip.placed[0].footprint["scratch"].bytes == 163 * 1024
    n = fitting + 1
    counts = counted({"seq_kv": n, "head_dim": 64})
    assert counts.read == {"q": 256, "k": 256 * n, "v": 256 * n, "scores": 8 * n}
    assert counts.written == {"out": 256, "scores": 8 * n}


@pytest.mark.parametrize("heads_kv", [1, 4, 32])
def test_only_packing_saves_the_group_size(heads_kv):
    workload = {"heads_q": 32, "heads_kv": heads_kv, "seq_kv": 512, "head_dim": 64}
    for pack, heads in ((True, heads_kv), (False, 32)):
        counts = counted(workload, {"pack_gqa": pack})
        assert counts.read["k"] + counts.read["v"] == heads * 512 * 128 * 4


def test_splits_read_q_again_and_merge_in_one_round():
    s = planned({"seq_kv": 4096, "head_dim": 64}, {"splits": 8})
    counts = count(*s.launches, chip=s.chip)
    assert (counts.read["q"], counts.read["k"]) == (8 * 256, 4096 * 256)
    assert (counts.marks["partial"], s.rounds) == (8, 1)


def test_refusals():
    with pytest.raises(Refusal, match=r"one query token a sequence, but seq_q is 4\. Use flash"):
        planned({"seq_q": 4, "seq_kv": 2})
    with pytest.raises(Refusal, match=r"scores of 1,048,576 keys take 4,194,304 bytes.*leave 101,376.*scores=dram"):
        planned({"seq_kv": "1m", "head_dim": 64}, {"scores": "l1"})
    with pytest.raises(Refusal, match="It fits with tile_kv=128"):
        planned({"seq_kv": 4096}, {"tile_kv": 512})


def test_psi_selects_without_a_copy_and_gamma_finds_the_same_place():
    array = np.arange(24).reshape(2, 3, 4)
    assert moa.gamma((2, 1), (3, 4)) == 9
    assert all(moa.psi(at, array) == array.ravel()[moa.gamma(at, moa.rho(array))] for at in np.ndindex(2, 3, 4))
    assert np.shares_memory(moa.psi((1, 2), array), array)
    assert moa.psi((1, 2), array)[0] == moa.gamma((1, 2), array.shape) == 20
    assert moa.psi((), array).shape == array.shape
    for index in [(2,), (-1,), (0, 0, 0, 0)]:
        with pytest.raises(InputError, match=r"outside the shape \(2, 3, 4\)"):
            moa.psi(index, array)
    with pytest.raises(InputError, match="should list whole numbers"):
        moa.gamma(1, (3,))


def test_concatenation_joins_along_the_first_axis():
    assert (
        moa.concatenate([[1, 2]], [[3, 4]]).tolist() == moa.concatenate([[1, 2]], [3, 4]).tolist() == [[1, 2], [3, 4]]
    )
    assert moa.concatenate(np.zeros((0, 2)), [3, 4]).shape == (1, 2)
    with pytest.raises(InputError, match=r"Cannot join shapes \(1, 2\) and \(3,\)"):
        moa.concatenate([[1, 2]], [1, 2, 3])


@pytest.mark.parametrize("heads_kv", [1, 2, 4])
def test_the_dnf_equals_the_tiled_onf(heads_kv):
    q, k, v = (a.astype(float) for a in normal((4, 20), (heads_kv, 150, 20), (heads_kv, 150, 12)))
    tiled = attention(q[None, :, None], k[None], v[None], kernel="moa-decode", config={"tile_kv": 32})
    np.testing.assert_allclose(moa.decode_dnf(q, k, v), tiled[0, :, 0], rtol=0, atol=1e-14)


def test_the_dnf_checks_its_shapes():
    assert moa.decode_dnf(np.ones(4), np.ones((0, 4)), np.ones((0, 2))).tolist() == [0, 0]
    with pytest.raises(InputError, match="h_q a multiple of h_kv"):
        moa.decode_dnf(*normal((3, 4), (2, 5, 4), (2, 5, 4)))


def test_an_append_writes_one_row_a_head_and_moves_nothing():
    cache, (k, v) = moa.KVCache(5, 6, 3, heads=2), normal((5, 2, 6), (5, 2, 3))
    assert cache.append(k[0], v[0]) == 2 * (6 + 3)
    first = cache.k
    with pytest.raises(InputError, match=r"v has shape \(2, 6\), but this cache takes \(2, 3\)"):
        cache.append(k[1], k[1])
    assert [cache.append(*token) for token in zip(k[1:], v[1:], strict=True)] == [18] * 4
    assert np.shares_memory(first, cache.k)
    np.testing.assert_array_equal(cache.v[1], moa.concatenate(v[:4, 1], v[4, 1]))
    with pytest.raises(Refusal, match="holds 5 of 5 tokens, so 1 more will not fit"):
        cache.append(k[0], v[0])
    with pytest.raises(InputError, match="capacity is 0"):
        moa.KVCache(0, 4)


def test_each_step_reports_its_own_traffic():
    q, k, v = normal((9, 16), (9, 16), (9, 8))
    steps = moa.decode_steps(q, k, v)
    assert [step.append_bytes for step in steps] == [(16 + 8) * 4] * 9
    assert [step.decode_bytes for step in steps] == [(16 + n * 16 + n * 8 + 8) * 4 for n in range(1, 10)]
    for t, step in enumerate(steps):
        np.testing.assert_allclose(step.output, moa.decode_dnf(q[t], k[: t + 1], v[: t + 1]), rtol=0, atol=1e-6)


def test_steps_continue_a_given_cache():
    cache, (q, k, v) = moa.KVCache(6, 8, heads=2), normal((6, 4, 8), (6, 2, 8), (6, 2, 8))
    moa.decode_steps(q[:4], k[:4], v[:4], cache=cache)
    with pytest.raises(Refusal, match="holds 4 of 6 tokens, so 3 more"):
        moa.decode_steps(q[3:], k[3:], v[3:], cache=cache)
    last = moa.decode_steps(q[4:], k[4:], v[4:], cache=cache)[-1]
    assert (last.length, len(cache), last.read["k"]) == (6, 6, 2 * 6 * 8 * 4)
    np.testing.assert_allclose(last.output, moa.decode_dnf(q[5], cache.k, cache.v), rtol=0, atol=1e-6)


@needs_gcc
@pytest.mark.parametrize("workload", AWKWARD)
def test_the_c_kernel_matches_the_oracle(workload):
    assert execute(KERNEL, workload, backend="openacc", check=True).check.passed


@needs_gcc
def test_the_c_kernel_has_the_bits_of_a_sequential_reference():
    assert [exactness(n, 64, 48, seed=n) for n in (1, 4, 1000)] == [(48, 0, 0.0)] * 3
    q, k, v = normal((6, 33), (2, 500, 33), (2, 500, 17))
    ours = moa.decode_openacc(q, k, v)
    assert ours.tobytes() == sequential_reference(q, k, v).tobytes()


@needs_gcc
def test_the_c_kernel_adds_in_order():
    """With equal weights, the 1 survives only if it comes after the large values have cancelled."""
    q, k, v = np.zeros(2), np.zeros((4, 2)), np.array([[2.0**30], [-(2.0**30)], [0], [1]])
    assert [moa.decode_openacc(q, k, values).item() for values in (v, v[::-1])] == [0.25, 0]


@needs_gcc
def test_the_c_kernels_lanes_have_unit_stride():
    assert lane_strides(h_q=4, h_kv=2) == {"q": {1}, "k": {1}, "v": {1}, "out": {1}}


@needs_gcc
def test_builds_at_once_leave_one_library_and_new_flags_another(tmp_path, monkeypatch):
    monkeypatch.setenv("PERFSIM_CACHE_DIR", str(tmp_path))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda n: exactness(n).differing, [4, 5])) == [0, 0]
    (library,) = tmp_path.iterdir()
    built = library.stat().st_mtime_ns
    build.library()
    assert library.stat().st_mtime_ns == built
    monkeypatch.setenv("PERFSIM_CFLAGS", "-O0")
    build.library()
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PERFSIM_CC", "no-such-cc", "needs a C compiler, but 'no-such-cc' was not found. Install gcc"),
        pytest.param("PERFSIM_CFLAGS", "-fno-such-flag", r"could not build(.|\n)*no-such-flag", marks=needs_gcc),
        pytest.param("PERFSIM_CFLAGS", "'-O2", "PERFSIM_CFLAGS cannot be split", marks=needs_gcc),
        pytest.param("PERFSIM_CACHE_DIR", __file__, "Set PERFSIM_CACHE_DIR to a folder", marks=needs_gcc),
    ],
)
def test_a_build_that_fails_says_what_to_do(variable, value, message, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=message):
        execute(KERNEL, {"seq_kv": 8}, backend="openacc")


@pytest.mark.parametrize(("field", "message"), [({"dtype": "fp64"}, "computes in fp32"), ({"softcap": 5}, "softcap")])
def test_the_backend_refuses_what_the_c_kernel_lacks(field, message):
    with pytest.raises(Refusal, match=message):
        execute(KERNEL, field, backend="openacc")
