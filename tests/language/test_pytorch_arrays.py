"""PyTorch's tensors as inputs, and `sdpa` against PyTorch's own."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

import kernels_ref
from kernels_ref import InputError, Refusal, sdpa
from kernels_ref._api.masks import pieces

torch = pytest.importorskip("torch")
theirs = torch.nn.functional.scaled_dot_product_attention


def drawn(*shapes, dtype=torch.float32):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=random).to(dtype) for shape in shapes]


@pytest.mark.slow
def test_importing_leaves_torch_alone():
    code = "import sys, kernels_ref; kernels_ref.execute('flash'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_attention_takes_strided_tensors_that_require_grad(name):
    import ml_dtypes

    dtype = getattr(ml_dtypes, name, name)
    tensors = [x.requires_grad_().transpose(1, 2) for x in drawn(*[(2, 9, 3, 16)] * 3, dtype=getattr(torch, name))]
    out = kernels_ref.attention(*tensors, lengths=torch.tensor([9, 4]))
    same = kernels_ref.attention(*(x.detach().float().numpy().astype(dtype) for x in tensors), lengths=[9, 4])
    assert isinstance(out, np.ndarray) and out.dtype == dtype and out.tobytes() == same.tobytes()


def test_the_other_problems_take_tensors():
    def as_tensors(done):
        floats = {name: x for name, x in done.inputs.items() if x.dtype.kind == "f"}
        return done.inputs | {name: torch.tensor(x).bfloat16().requires_grad_() for name, x in floats.items()}

    done = kernels_ref.execute("typhoon-mla", {"heads_q": 2, "seq_kv": 20})
    np.testing.assert_array_equal(kernels_ref.mla(**as_tensors(done)).astype("f4"), done.output.astype("f4"))
    q, cache, weights = drawn((1, 1, 16, 128), (1, 64, 1, 128), (1, 16), dtype=torch.bfloat16)
    logits = kernels_ref.mqa_logits(q.requires_grad_(), cache, weights=weights)
    wanted = weights.float() @ (q[0, 0].float() @ cache[0, :, 0].float().T).relu()
    np.testing.assert_allclose(logits, wanted.detach(), atol=1e-3)


def test_a_tensor_that_cannot_be_read_is_named():
    q, k, v = drawn(*[(1, 1, 2, 8)] * 3)
    for bad in (k.to("meta"), k.to(torch.float8_e4m3fnuz), k.to_sparse()):
        with pytest.raises(InputError, match="'k' cannot be read as an array"):
            kernels_ref.attention(q, bad, v)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 3, 5, 8), (2, 3, 9, 8), (2, 3, 9, 4)], {"is_causal": True}),
        ([(2, 3, 9, 8), (2, 3, 5, 8), (2, 3, 5, 8)], {"is_causal": True, "scale": 0.7}),
        ([(5, 8), (7, 8), (7, 8)], {"scale": -0.5}),
        ([(3, 5, 8), (3, 7, 8), (3, 7, 8)], {"scale": 0.0}),
        ([(2, 3, 4, 5, 8), (1, 3, 1, 7, 8), (2, 1, 4, 7, 8)], {}),
        ([(1, 5, 8), (2, 3, 7, 8), (3, 7, 8)], {}),
        ([(2, 12, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8)], {"enable_gqa": True}),
        ([(2, 3, 0, 8), (2, 3, 7, 8), (2, 3, 7, 8)], {}),
        ([(2, 3, 5, 8), (2, 3, 0, 8), (2, 3, 0, 8)], {}),
    ],
)
def test_sdpa_has_pytorchs_shapes_and_options(shapes, options):
    tensors = drawn(*shapes, dtype=torch.float64)
    torch.testing.assert_close(sdpa(*tensors, **options), theirs(*tensors, **options))


@pytest.mark.parametrize("shape", [(6, 7), (2, 1, 1, 7), (2, 1, 6, 7), (4, 6, 7), (2, 4, 6, 1)])
@pytest.mark.parametrize("hidden", [None, -torch.inf, torch.finfo(torch.float32).min])
def test_sdpa_runs_any_mask(shape, hidden):
    q, k, v, noise = drawn((2, 4, 6, 8), (2, 2, 7, 8), (2, 2, 7, 8), shape)
    mask = noise > -0.3
    mask.view(-1, shape[-1])[1] = False
    mask = mask if hidden is None else torch.where(mask, 0.5, hidden)
    torch.testing.assert_close(sdpa(q, k, v, mask, enable_gqa=True), theirs(q, k, v, mask, enable_gqa=True))


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=5)))
def test_pieces_make_up_their_mask(seen):
    made = np.zeros(seen.shape, int)
    for queries, keys, causal, window in pieces(seen):
        for n, query in enumerate(queries):
            made[query, (keys[: len(keys) - len(queries) + n + 1] if causal else keys)[-(window or len(keys)) :]] += 1
    np.testing.assert_array_equal(made, seen)


def test_a_padded_sliding_window_is_one_call():
    seen = np.tril(np.ones((50, 60), bool), 10) & np.triu(np.ones((50, 60), bool), 3) & (np.arange(60) >= 15)
    (piece,) = pieces(seen)
    assert (piece.queries[0], piece.keys[0], piece.causal, piece.window) == (5, 15, True, 8)


def test_sdpa_runs_the_kernel_that_is_named():
    q, k, v = drawn(*[(1, 2, 40, 64)] * 3, dtype=torch.bfloat16)
    out = sdpa(q, k, v, is_causal=True, kernel="fa2", hardware="a100")
    same = kernels_ref.attention(q, k, v, causal=True, kernel="fa2", hardware="a100")
    assert out.dtype == torch.bfloat16 and (out.float().numpy() == same.astype("f4")).all()
    with pytest.raises(Refusal, match="tt-decode takes 1 query token"):
        sdpa(q, k, v, kernel="tt-decode")
    with pytest.raises(InputError, match="no config key"):
        sdpa(q, k, v, config={"nothing": 1})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dropout_p": 0.1}, "no kernel has dropout"),
        ({"attn_mask": torch.arange(3.0)}, "That is a bias"),
        ({"attn_mask": torch.tensor([0, -20.0, 0])}, "That is a bias"),
        ({"attn_mask": torch.tensor([0, torch.nan, 0])}, "That is a bias"),
        ({"attn_mask": torch.ones(3, dtype=torch.int64)}, "boolean or floating"),
        ({"attn_mask": torch.ones(4, 4).bool()}, "does not broadcast"),
        ({"attn_mask": torch.ones(3, 3).bool(), "is_causal": True}, "Keep one"),
        ({"key": torch.ones(2, 2, 3, 8)}, "enable_gqa=True"),
        ({"key": torch.ones(3, 4, 3, 8)}, "batch axes"),
        ({"key": torch.ones(2, 4, 3, 9)}, "but need"),
        ({"key": torch.ones(2, 4, 3, 8).half()}, "one floating type"),
        ({"key": np.ones((2, 4, 3, 8))}, "takes tensors"),
    ],
)
def test_sdpa_refuses_what_it_cannot_run(changes, message):
    with pytest.raises(InputError, match=message):
        sdpa(**dict(zip(("query", "key", "value"), drawn(*[(2, 4, 3, 8)] * 3), strict=True)) | changes)


def test_a_backward_pass_fails_aloud():
    (q,) = drawn((1, 1, 3, 8))
    with pytest.raises(Refusal, match="no backward pass"):
        (sdpa(q.requires_grad_(), q, q) + q).sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("padding", [slice(0), slice(4), slice(-4, None)], ids=["none", "left", "right"])
@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_a_transformers_model_gives_the_same_logits(family, padding, monkeypatch):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"sliding_window": 5} if family == "Mistral" else {}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=50, num_hidden_layers=2, initializer_range=0.2, **sizes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").eval()
    tokens, mask = torch.randint(50, (2, 16)), torch.ones(2, 16, dtype=torch.int64)
    mask[0, :12][padding] = 0

    def logits():
        """A prompt, three more tokens at once, and one step of decode."""
        cache, parts = transformers.DynamicCache(config=config), []
        for start, stop in ((0, 12), (12, 15), (15, 16)):
            parts.append(model(tokens[:, start:stop], attention_mask=mask[:, :stop], cache=cache).logits)
        return torch.cat(parts, dim=1)

    def counted(calls, *tensors, **options):
        calls.append(1)
        return sdpa(*tensors, **options)

    wanted, calls = logits(), []
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", partial(counted, calls))
    torch.testing.assert_close(logits(), wanted, atol=1e-4, rtol=0)
    assert len(calls) == 6
