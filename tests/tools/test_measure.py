"""`measure` on GPUs that are stood in for: PyTorch's attention is real and on the CPU, and the card is described."""

import csv
from pathlib import Path
from types import SimpleNamespace

import pytest

import perfsim
from hwspecs import load_chip

torch = pytest.importorskip("torch")

# The name, the cores, the MiB of memory, and the compute capability.
H100 = ("NVIDIA H100 80GB HBM3", 132, 81_090, (9, 0))
A100 = ("NVIDIA A100-SXM4-80GB", 108, 81_154, (8, 0))
H100_PCIE = ("NVIDIA H100 PCIe", 114, 81_090, (9, 0))
MI300X = ("AMD Instinct MI300X", 304, 196_592, (9, 4))


@pytest.fixture
def measured(monkeypatch, tmp_path):
    """A function that measures one small shape on a described card, and gives its row."""
    monkeypatch.chdir(tmp_path)
    randn, empty = torch.randn, torch.empty
    monkeypatch.setattr(torch, "randn", lambda *size, device, **rest: randn(*size, **rest))
    monkeypatch.setattr(torch, "empty", lambda size, device, **rest: empty(2**20, **rest))
    for function, answer in (("is_available", True), ("device_count", 1), ("synchronize", None)):
        monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)

    def measure(card, cudnn=91_900, **options):
        name, cores, memory, (major, minor) = card
        properties = SimpleNamespace(
            name=name, multi_processor_count=cores, total_memory=memory * 2**20, major=major, minor=minor
        )
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        monkeypatch.setattr(torch.version, "hip", "6.4" if name.startswith("AMD") else None)
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
        (row,) = perfsim.measure({"heads_q": 2, "seq_kv": 64}, out="m.csv", repeats=1, **options)
        assert row["time_us"] > 0
        return row

    return measure


@pytest.mark.parametrize(
    ("card", "chip"),
    [
        (H100, "h100"),
        (A100, "a100"),
        (("NVIDIA H200", 132, 143_156, (9, 0)), "h200"),
        (("NVIDIA L40S", 142, 45_596, (8, 9)), "l40s"),
    ],
)
def test_a_built_in_nvidia_card_is_timed_as_fa2(card, chip, measured):
    row = measured(card, cudnn=91_000)
    assert (row["kernel"], row["hardware"], row["device"], row["note"]) == ("fa2", chip, card[0], None)
    assert not Path("m-chip.toml").exists()


@pytest.mark.parametrize(
    ("card", "base", "why"),
    [
        (H100_PCIE, "h100", "114 cores, not 132"),
        (("NVIDIA H100 NVL", 132, 95_330, (9, 0)), "h100", "93.1 GiB of memory"),
        (("NVIDIA H200 NVL", 132, 143_156, (9, 0)), "h200", "the NVL form"),
        (("NVIDIA A100 80GB PCIe", 108, 81_154, (8, 0)), "a100", "the PCIe form"),
        (("NVIDIA A100-SXM4-40GB", 108, 40_442, (8, 0)), "a100", "39.49 GiB of memory"),
        (("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 42, 40_192, (8, 0)), "a100", "42 cores, not 108"),
        (("NVIDIA GeForce RTX 4090", 128, 24_111, (8, 9)), "l40s", "128 cores, not 142"),
        (("NVIDIA Future", 148, 182_632, (10, 0)), "h100", "148 cores, not 132"),
    ],
)
def test_another_form_of_a_card_gets_a_chip_file(card, base, why, measured):
    row = measured(card)
    chip = load_chip("m-chip.toml")
    assert (row["hardware"], chip.cores, chip.dram.capacity) == ("m-chip.toml", card[1], card[2] * 2**20)
    assert f'base = "{base}"' in Path("m-chip.toml").read_text()
    assert f"is not {base}: " in row["note"] and why in row["note"] and "not m-chip" not in row["note"]


def test_the_table_of_another_form_can_be_predicted(measured):
    measured(H100_PCIE)
    with Path("m.csv").open() as file:
        assert "114 cores" in next(csv.DictReader(file))["note"]
    assert perfsim.validate("m.csv", jobs=1).rows[0]["predicted_us"] > 0


@pytest.mark.parametrize(
    ("card", "cudnn", "noted"),
    [(H100, 91_501, True), (H100, 91_500, False), (H100, None, False), (A100, 91_900, False)],
)
def test_it_says_where_a_plain_call_would_take_cudnn(card, cudnn, noted, measured):
    assert ("cuDNN first" in (measured(card, cudnn)["note"] or "")) == noted


def test_rocm_is_not_labelled_fa2(measured):
    row = measured(MI300X)
    assert (row["kernel"], row["hardware"]) == ("flash", "mi300x")
    assert "AOTriton" in row["note"] and "cuDNN" not in row["note"]


def test_a_named_chip_or_an_old_file_is_kept_and_compared(measured):
    row = measured(H100_PCIE, hardware="h100")
    assert row["hardware"] == "h100" and "not h100: it has 114 cores, not 132" in row["note"]
    measured(H100_PCIE)
    assert "not m-chip: it has 132 cores, not 114" in measured(("NVIDIA H100 NVL", 132, 95_330, (9, 0)))["note"]


def test_a_device_that_is_not_there(measured):
    with pytest.raises(perfsim.InputError, match=r"no device 'cuda:1'.* below 1"):
        measured(H100, device="cuda:1")
    assert measured(H100, device="cuda:0")["hardware"] == "h100"
