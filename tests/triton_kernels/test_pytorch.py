"""PyTorch code that was written for a GPU, on a machine with none."""

import copy
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as attention  # noqa: E402

from hwspecs.interface import load_chip  # noqa: E402
from hwspecs.support.errors import InputError  # noqa: E402
from kernels_ref._frontends.triton.host.tensors import NoValues, pretending  # noqa: E402

GPU = torch.device("cuda", 0)
either = pytest.mark.parametrize("values", [True, False])
modes = pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])


def gpu(values=True, chip="h100", clock=lambda: 0.0):
    return pretending(load_chip(chip), values, clock)


def large(*shape, **options):
    return torch.randn(*shape or (1024, 1024), device="cuda", **options)


def floats(host, tensor):
    return host.pointer("x", tensor).storage.data.view(np.float32)


@either
def test_every_way_to_name_the_device(values):
    with gpu(values):
        made = [torch.ones(2, device=device) for device in ("cuda", "cuda:0", 0, GPU, torch.device(0))]
        x = torch.ones(2, pin_memory=True).pin_memory()
        made += [x.cuda(), x.cuda(0), x.to(0), x.to("cuda", torch.half, True), x.to(device=GPU, non_blocking=True)]
        made += [x.to(made[0]), torch.as_tensor(x, device="cuda"), torch.tensor([1, 1], device="cuda")]
        made += [torch.nn.LayerNorm(2).cuda().weight, torch.nn.LayerNorm(2).to(0, torch.half).weight]
        with torch.device("cuda"):
            made.append(torch.ones(2))
        torch.set_default_device("cuda")
        made.append(torch.ones(2))
        assert [(t.device, t.is_cuda, t.tolist()) for t in made] == [(GPU, True, [1, 1])] * len(made)


def test_everything_is_put_back_after_an_error():
    owners = (torch, torch.cuda, torch.cuda.nvtx, torch.cuda.CUDAGraph, torch.version, torch.autograd)
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(ZeroDivisionError), gpu():
        torch.set_default_device("cuda")
        raise ZeroDivisionError
    for owner, old in zip(owners, before, strict=True):
        assert [name for name, value in old.items() if vars(owner)[name] is not value] == []
    assert torch.ones(1).device.type == "cpu"
    assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize(
    ("chip", "expected"),
    [
        ("h100", ("NVIDIA H100 SXM", (9, 0), 132, 32, 232448, False)),
        ("l40s", ("NVIDIA L40S", (8, 9), 142, 32, 101376, False)),
        ("mi300x", ("AMD Instinct MI300X", (9, 4), 304, 64, 65536, True)),
    ],
)
def test_the_device_is_the_chip(chip, expected):
    with gpu(chip=chip):
        p, cuda = torch.cuda.get_device_properties(0), torch.cuda
        found = cuda.get_device_name(), cuda.get_device_capability(), p.multi_processor_count, p.warp_size
        assert (*found, p.shared_memory_per_block_optin, bool(torch.version.hip)) == expected


def test_events_read_the_clock_and_graphs_are_refused():
    with gpu(clock=iter([1.0, 1.25]).__next__):
        start = torch.cuda.Event(enable_timing=True)
        with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.nvtx.range("step"), torch.cuda.device(0):
            start.record()
        assert start.elapsed_time(torch.cuda.current_stream().record_event()) == 250
        with pytest.raises(InputError, match="Call the function directly"):
            torch.cuda.CUDAGraph()


def test_seeds():
    expected = torch.rand(3, generator=torch.Generator().manual_seed(5)).tolist()
    with gpu():
        generator = torch.Generator(device="cuda").manual_seed(5)
        assert isinstance(generator, torch.Generator)
        assert torch.rand(3, device="cuda", generator=generator).tolist() == expected
        for seed in (torch.manual_seed, torch.cuda.manual_seed):
            seed(5)
            assert torch.rand(3, device="cuda").tolist() == expected


def test_a_pointer_is_the_tensors_own_memory():
    before = torch.nn.Parameter(torch.zeros(2, 3))
    with gpu() as host:
        whole, row = host.pointer("w", before), host.pointer("r", SimpleNamespace(base=before[1]))
        assert (row.storage, row.offset, row.storage.size) == (whole.storage, 12, 24)
        floats(host, before)[4] = 7
    assert before.tolist() == [[0, 0, 0], [0, 7, 0]]


def test_a_transfer_copies():
    with gpu() as host:
        original = torch.zeros(1)
        x = original.cuda()
        assert x.cuda() is x.to(x.device) is x
        fetched = x.cpu()
        floats(host, x)[0] = 1
        assert (original.item(), fetched.item(), x.item()) == (0, 0, 1)


def test_addresses():
    with gpu(False) as host:
        a, b, real, unasked = large(), large(), large(4), large(4)
        table = [t.data_ptr() for t in (a, b, real)]
        assert table[0] % 256 == table[1] % 256 == 0 and table[1] - table[0] >= 4 << 20
        assert a[0, 3:].data_ptr() == table[0] + 12
        large().data_ptr()
        assert host.addressed() == {at: host.pointer("", t) for at, t in zip(table, (a, b, real), strict=True)}
        del unasked


@modes
@either
def test_operations_that_would_launch_are_listed(values, mode):
    with gpu(values) as host, mode():
        x = torch.zeros(4, 4, device="cuda")
        (x @ x).mean().item()
        x.contiguous().t().contiguous().view(-1)[2:].reshape(2, 7).to("cuda").cpu()
        torch.empty_like(x).size(), (torch.ones(3) + 1).cuda()
        with host.unseen():
            x.zero_()
        assert host.uncounted() == {"zeros": 1, "matmul": 1, "mean": 1, "contiguous": 1}
        assert host.uncounted() == {}


@modes
def test_large_floats_are_hollow(mode):
    with gpu(False) as host, mode():
        cache, small, n = torch.zeros(2**15, 2**20, dtype=torch.half, device="cuda"), large(512), 2**17
        assert (host.pointer("k", cache).storage.size, host.pointer("k", cache).storage.data) == (64 << 30, None)
        made = [torch.ones_like(cache), small.new_ones(n, n), cache.float(), small.repeat(n, n), cache * small[0]]
        made += [small.expand(n * n, -1).contiguous(), torch.cat([small] * 513), small[:, None] * large(n)]
        made += [torch.arange(n * 4).float(), cache[torch.tensor([True, False]).repeat(2**14)], cache.argmax(0)]
        assert [tensor.is_meta for tensor in made] == [True] * len(made)
        assert made[-2].shape == (2**14, 2**20)
        assert (cache.t() * 2).stride() == torch.empty_like(cache.t()).stride() == (1, 2**20)


@modes
def test_integers_and_small_floats_are_real(mode):
    with gpu(False), mode():
        hollow = large()
        assert hollow.new_zeros(2, dtype=torch.int32).tolist() == [0, 0]
        assert hollow.new_tensor([3, 4], dtype=torch.int32).tolist() == [3, 4]
        assert torch.ones_like(hollow, dtype=torch.int32).sum().item() == 2**20
        assert torch.full_like(hollow[0], 0.5).sum().item() == 512
        assert torch.ones(2**18, device="cuda").sum().item() == 2**18
        assert sorted(torch.rand(5, device="cuda").argsort().tolist()) == [0, 1, 2, 3, 4]


READS = [
    lambda x: x[0].item(),
    lambda x: bool(x[0] > 0),
    lambda x: x.cpu().tolist(),
    lambda x: x.cpu().numpy(),
    lambda x: np.asarray(x),
    lambda x: f"{x.max():.3f}",
    lambda x: torch.allclose(x, x),
    lambda x: torch.equal(x, x),
    lambda x: torch.testing.assert_close(x, x),
    lambda x: x.nonzero(),
    lambda x: x.unique(),
    lambda x: torch.ones(4)[x > 0],
    lambda x: torch.ones(4).add_(x).tolist(),
    lambda x: copy.deepcopy(x).tolist(),
]


@modes
@pytest.mark.parametrize("read", READS)
def test_unknown_values_cannot_be_read(read, mode):
    with gpu(False) as host, mode():
        forgotten = large(4)
        host.forget(host.pointer("out", forgotten).storage)
        for x in (large()[0, :4], forgotten):
            with pytest.raises(NoValues, match=rf"test_pytorch.py:{read.__code__.co_firstlineno}: .*--no-values"):
                read(x)
            assert str(x) == f"{x}" == "tensor(<not computed>, size=(4,), dtype=torch.float32)"


def test_what_is_wholly_overwritten_is_known_again():
    with gpu(False) as host:
        x = large(2)
        storage = host.pointer("x", x).storage
        host.forget(storage)
        x[0] = 1
        assert storage.data is None
        x.fill_(3)
        assert storage.data.view(np.float32).tolist() == x.tolist() == [3, 3]


@either
def test_a_function_allocates_and_launches_in_both_directions(values):
    class Double(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda")
        def forward(ctx, x):
            out = torch.empty(x.shape, device=x.device)
            floats(host, out)[:] = 2 * floats(host, x)
            return out

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, grad):
            assert grad.is_cuda
            return Double.forward(ctx, grad.contiguous().to("cuda"))

    with gpu(values) as host:
        x = torch.ones(2, device="cuda", requires_grad=True)
        Double.apply(x * 3).sum().backward()
        assert x.grad.tolist() == torch.autograd.grad(Double.apply(x * 3).sum(), x)[0].tolist() == [6, 6]


@modes
@either
@pytest.mark.parametrize("device", ["cuda", None])
def test_a_library_operation_is_part_of_the_script(device, values, mode):
    @torch.library.custom_op("perfsim_test::count", mutates_args=(), device_types=device)
    def count(x: torch.Tensor) -> torch.Tensor:
        assert x.is_cuda
        out = torch.zeros(1, device=x.device)
        floats(host, out)[0] = host.pointer("x", x).storage.size
        return out

    with gpu(values) as host, mode():
        assert torch.compile(count)(large()).item() == 4 << 20
        assert host.uncounted() == {"randn": 1, "zeros": 1}


def test_gradients_cross_between_hollow_and_real():
    with gpu(False):
        x, weight = large(requires_grad=True), large(1024, requires_grad=True)
        for _ in range(2):
            (x * weight).sum().backward()
        assert (x.grad.shape, weight.grad.shape) == (x.shape, weight.shape)
        with pytest.raises(NoValues):
            weight.grad.tolist()


@either
def test_autocast(values):
    with gpu(values):
        with torch.autocast("cuda", torch.bfloat16):
            assert (large() @ large(1024, 2)).dtype == torch.bfloat16
        assert (large() @ large(1024, 2)).dtype == torch.float32


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION])
def test_attention_as_a_reference(backend):
    with gpu(), sdpa_kernel(backend):
        q, k, v = large(3, 1, 2, 4, 16)
        torch.testing.assert_close(attention(q, k, v), (q @ k.mT / 4).softmax(-1) @ v)
        with pytest.raises(AssertionError, match="not close"):
            torch.testing.assert_close(attention(q, k, v), v)
    with gpu(False), sdpa_kernel(backend):
        k = large(1, 2, 2**20, 16)
        assert attention(q, k, k).shape == q.shape


@pytest.mark.slow
def test_making_inputs_imports_nothing_slow():
    script = """
import sys, torch
from hwspecs.interface import load_chip
from kernels_ref._frontends.triton.host.tensors import pretending
with pretending(load_chip("h100"), False, float):
    x = torch.randn(64, 512, 512, device="cuda") * 0.5 + torch.empty(512, device="cuda").normal_()
    torch.zeros_like(x.half().transpose(0, 1).contiguous().uniform_()).reshape(-1)[5:].clone()
print({"sympy", "torch._dynamo"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
