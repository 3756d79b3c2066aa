"""`measure` on GPUs that are stood in for: PyTorch's attention is real and on the CPU, and the card is described."""

import csv
import json
import runpy
import shlex
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

import perfsim
from hwspecs import load_chip
from perfsim._tools.calibration import measure as measuring
from perfsim._tools.calibration import nsight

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
        (("NVIDIA Future", 160, 182_632, (10, 0)), "b200", "160 cores, not 148"),
        (("NVIDIA RTX PRO 6000 Blackwell", 180, 97_280, (12, 0)), "rtx-pro-6000", "180 cores, not 188"),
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


READ, WRITE, SECTORS = "dram__bytes_read.sum", "dram__bytes_write.sum", "lts__t_sectors_srcunit_tex_op_read.sum"
# Two kernels, in the layout that ncu is assumed to have. They hit 80% and 0%, and 75% together.
REPORT = f"""==PROF== Connected to process 7 (python)
a line that the program printed
"ID","Process ID","Kernel Name","Section Name","Metric Name","Metric Unit","Metric Value"
"0","7","split<128, 64>(Params)","Command line profiler metrics","{READ}","byte","1,200,000"
"0","7","split<128, 64>(Params)","Command line profiler metrics","{WRITE}","byte","0"
"0","7","split<128, 64>(Params)","Command line profiler metrics","{SECTORS}","sector","187,500"
"1","7","combine(Params)","Command line profiler metrics","{READ}","byte","400000"
"1","7","combine(Params)","Command line profiler metrics","{WRITE}","byte","4,096"
"1","7","combine(Params)","Command line profiler metrics","{SECTORS}","sector","12500.00"
==PROF== Disconnected from process 7
"""
DENIED = "==ERROR== ERR_NVGPUCTRPERM - The user does not have permission to access NVIDIA GPU Performance Counters"


def says(text):
    return f"printf '%s\\n' {shlex.quote(text)}"


@pytest.fixture
def ncu(monkeypatch, tmp_path):
    """A function that puts a fake ncu on the path. Its runs are shell commands: the trial's, then each case's."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(*runs):
        turns = "".join(f"{number}) {run};;\n" for number, run in enumerate(runs))
        (tmp_path / "turn").write_text("0\n")
        record = "read n < turn; echo $((n + 1)) > turn; printf '%s\\n' \"$@\" > given"
        (tmp_path / "ncu").write_text(f"#!/bin/sh\n{record}\ncase $n in\n{turns}esac\n")
        (tmp_path / "ncu").chmod(0o755)

    return install


def given():
    """The arguments of ncu's last run: its own, and the program that it was to profile."""
    words = Path("given").read_text().splitlines()
    return " ".join(words[: words.index(sys.executable)]), words[words.index(sys.executable) :]


def saved():
    with Path("m.csv").open() as file:
        return list(csv.DictReader(file))


def test_counters_are_summed_over_kernels_and_can_be_validated(measured, ncu):
    assert "l2_hit_pct" not in measured(H100)
    ncu(says(REPORT), says(REPORT))
    row = measured(H100, counters=True)
    assert (row["dram_read_bytes"], row["dram_write_bytes"], row["l2_hit_pct"]) == (1_600_000, 4096, 75)
    (predicted,) = perfsim.validate("m.csv", jobs=1).predictions
    assert list(predicted.case.counters.values()) == [1_600_000, 4096, 75] and not predicted.error
    flags, _ = given()
    assert all(part in flags for part in ("--csv", "--print-units base", "--profile-from-start off", READ, SECTORS))
    assert row["cache"] == "warm" and "--cache-control none --replay-mode application" in flags
    nsight.Nsight("ncu", "cuda")._run(perfsim.Workload(), "cold")
    assert "--cache-control all --replay-mode kernel" in given()[0]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_child_profiles_one_call_of_the_case_after_warming(measured, ncu, monkeypatch):
    ncu(says(REPORT), says(REPORT))
    measured(H100, counters=True, device="cuda:0")
    log = []

    @contextmanager
    def profile():
        log.append("start")
        yield
        log.append("stop")

    monkeypatch.setattr(torch.cuda, "set_device", log.append)
    monkeypatch.setattr(torch.cuda.profiler, "profile", profile)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, k, v, **_: log.append(k.shape))
    child = given()[1]
    monkeypatch.setattr(sys, "argv", child[child.index("-m") + 1 :])
    runpy.run_module(sys.argv[0], run_name="__main__")
    keys = (1, 2, 64, 128)
    assert log == [0, keys, keys, keys, "start", keys, "stop"]


@pytest.mark.parametrize(
    ("card", "device", "trial", "message"),
    [
        (H100, "cpu", says(REPORT), "NVIDIA GPU, and the device is the CPU"),
        (MI300X, None, says(REPORT), "NVIDIA GPU, and the device is AMD"),
        (H100, None, None, "no `ncu` is on the PATH"),
        (H100_PCIE, None, says(DENIED), "ERR_NVGPUCTRPERM.*NVreg_RestrictProfilingToAdminUsers=0"),
        (H100, None, says(DENIED) + " >&2; exit 1", "Run as root"),
        (H100, None, says("==ERROR== unrecognised option"), "unrecognised option"),
        (H100, None, says("==WARNING== No kernels were profiled."), "no counters.*No kernels were profiled"),
        (H100, None, says(REPORT.replace('"byte","0"', '"Mbyte","12"')), "'12 Mbyte', not a count of bytes"),
        (H100, None, says(REPORT.replace("4,096", "n/a")), "'n/a byte', not a count"),
        (H100, None, says(REPORT.replace("4,096", "4.000")), "'4.000 byte', not a count"),
        (H100, None, says(REPORT.replace(WRITE, "other", 1)), f"no {WRITE} for a kernel"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_counters_are_refused_before_any_work(card, device, trial, message, measured, ncu, monkeypatch):
    if trial:
        ncu(trial)
    monkeypatch.setattr(measuring, "_seconds", lambda *_: pytest.fail("it began to time"))
    Path("m.csv").write_text("earlier timings")
    with pytest.raises(perfsim.InputError, match=f"{message}.*leave out --counters"):
        measured(card, counters=True, device=device)
    assert Path("m.csv").read_text() == "earlier timings" and not Path("m-chip.toml").exists()


def test_a_case_that_cannot_be_counted_keeps_its_time(measured, ncu, cli):
    measured(H100)
    failure = "echo 'CUDA out of memory' >&2; exit 9"
    line = "measure --counters --vary seq_kv=32,64 --repeats 1 --out m.csv"
    ncu(says(REPORT), failure, says(REPORT))
    printed = cli(line).stdout
    assert "Case 1: No counters. ncu ended with status 9: 'CUDA out of memory'" in printed and "1600000" in printed
    assert [(float(row["time_us"]) > 0, row["l2_hit_pct"]) for row in saved()] == [(True, ""), (True, "75.0")]
    ncu(says(REPORT), says(REPORT), failure)
    assert [row["l2_hit_pct"] for row in json.loads(cli(f"{line} --json").stdout)] == [75, None]


def test_times_are_saved_before_counting_and_an_interrupt_keeps_both(measured, ncu):
    ncu(says(REPORT), f"[ -s m.csv ] && {says(REPORT)}")

    def interrupt(done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        measured(H100, counters=True, vary={"batch": [1, 2]}, progress=interrupt)
    assert [(float(row["time_us"]) > 0, row["dram_write_bytes"]) for row in saved()] == [(True, "4096"), (True, "")]


def test_an_ncu_that_hangs_is_given_up(measured, ncu, monkeypatch):
    ncu("exec /bin/sleep 20")
    monkeypatch.setattr(nsight, "_LIMIT_S", 0.05)
    with pytest.raises(perfsim.InputError, match=r"past the limit of 0\.05 s"):
        measured(H100, counters=True)
