import json

import numpy as np
import pytest

import perfsim
from perfsim._tools.serving.requests import source_of

HEADS = {"heads_q": 8, "heads_kv": 2}
LINE = "step fa3 --model llama-3-8b --batch 4 --draws 3"
CLEAN = "seq_q,seq_kv\n1,1200\n1,300\n128,2048\n"


def drawn(batch, requests=None, lengths=None, prefill_tokens=0):
    """The requests of the first draw."""
    return source_of(requests, lengths, prefill_tokens).draw(np.random.default_rng(0), batch)


def call(kernel, requests, **more):
    queries, keys = zip(*requests, strict=True)
    return perfsim.simulate(kernel, None, HEADS | {"seq_q": queries, "seq_kv": keys, "causal": True} | more).time_us


def test_a_kernel_that_takes_ragged_queries_gets_one_call():
    requests = [(1, 700), (64, 256)]
    found = perfsim.step("fa3", None, HEADS, batch=6, requests=requests, draws=1)
    assert len(set(drawn(6, requests))) == 2
    assert found.median_us == call("fa3", drawn(6, requests)) and found.calls == {"fa3": 1}


def test_otherwise_decodes_and_prefills_are_two():
    found = perfsim.step("tt-decode", None, HEADS, batch=4, lengths="fixed:4096", prefill_tokens=64, draws=1)
    *decodes, chunk = drawn(4, lengths="fixed:4096", prefill_tokens=64)
    assert found.median_us == pytest.approx(call("tt-decode", decodes) + call("tt-prefill", [chunk]))
    assert found.calls == {"tt-decode + tt-prefill": 1}


@pytest.mark.parametrize(
    ("kernel", "chip", "model", "way"),
    [
        ("flashmla", "h100", "deepseek-v3", "flashmla + fa3"),
        ("amd-decode", None, "llama-3-8b", "amd-decode + aiter-v3"),
    ],
)
def test_a_decode_kernel_has_a_partner(kernel, chip, model, way):
    found = perfsim.step(kernel, chip, model=model, tp=8, batch=2, lengths="fixed:4k", prefill_tokens=256, draws=1)
    assert found.calls == {way: 1} and not found.what_if


def test_the_figures_are_of_seeded_draws_over_all_layers(cli):
    line = "step fa3 --model llama-3-8b --batch 4 --lengths lognormal:500:1 --draws 9 --json --seed"
    one, again, other = (json.loads(cli(f"{line} {seed}").stdout) for seed in (1, 1, 2))
    times = sorted(one["times_us"])
    assert one == again and one["times_us"] != other["times_us"]
    assert one["median_us"] == times[4] == pytest.approx(32 * one["layer_median_us"])
    assert times[7] < one["p99_us"] <= times[8]


def test_lengths_follow_their_distribution_and_prompts_fill_the_budget():
    requests = drawn(4000, lengths="lognormal:2k:0.5", prefill_tokens=5000)
    logs = np.log([keys for queries, keys in requests if queries == 1])
    assert np.exp(np.median(logs)) == pytest.approx(2048, rel=0.03) and logs.std() == pytest.approx(0.5, rel=0.05)
    assert len(requests) == 4000 and sum(queries for queries, _ in requests if queries > 1) == 5000
    assert {keys for _, keys in drawn(200, lengths="uniform:3:5")} == {3, 4, 5}


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeffRequests of May\r\n\r\nSeq_Q;SEQ_KV;user\r\n1;1200;a\r\n;;\r\n1;300;b\r\n128;2k;c\r\n".encode(),
        "seq_kv\tseq_q\n1200.0\t1\n3E+02\t1\n2048\t128\n".encode("utf-16"),
        b'seq_q,seq_kv\n1,"1,200"\n1,300\n128,"2,048"\n',
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_reads_like_a_clean_one(saved, tmp_path):
    (tmp_path / "clean.csv").write_text(CLEAN)
    (tmp_path / "saved.csv").write_bytes(saved)
    assert drawn(20, tmp_path / "saved.csv") == drawn(20, tmp_path / "clean.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("seq_q,seq_kv\n", "no requests"),
        ("seq_q,length\n1,5\n", "no column seq_kv"),
        ("seq_q,seq_kv\n1,5\n9,5\n", "row 3: seq_q is 9 and seq_kv 5"),
        ("seq_q,seq_kv\n1,\n", "seq_kv is empty"),
        ("seq_q,seq_kv\n1,long\n", "long"),
    ],
)
def test_a_bad_file_is_named(cli, tmp_path, text, message):
    (tmp_path / "r.csv").write_text(text)
    assert message in cli(f"{LINE} --requests r.csv", 2).output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINE, "--requests FILE.csv, or --lengths"),
        (f"{LINE} --lengths normal:1k:1", "no distribution"),
        (f"{LINE} --lengths lognormal:1k:9", "0 to 5"),
        (f"{LINE} --lengths lognormal:0:1", "outside 1 to"),
        (f"{LINE} --lengths fixed:1k --seq-kv 1k", "a step draws its lengths"),
        (f"{LINE} --lengths fixed:1k --draws 99999", "1 to 10,000"),
        ("step fa3 --lengths fixed:1k", "Give --batch"),
        ("step moa-decode --batch 2 --lengths fixed:4k --prefill-tokens 64", "--partner"),
    ],
)
def test_bad_input_is_named(cli, line, message):
    assert message in cli(line, 2).output
