import json

import pytest

import perfsim
from hwspecs import chip_names

LOAD = {"batch": 8, "seq_kv": 1024}
LLAMA = "compare --model llama-3-8b --batch 8 --seq-kv 1k"
# K and V, of 8 heads of 128 in bf16, in 32 layers.
LLAMA_BYTES_A_TOKEN = 2 * 8 * 128 * 2 * 32


@pytest.fixture(scope="module")
def everywhere():
    return perfsim.compare("llama-3-8b", LOAD, jobs=1)


def test_every_chip_gets_a_kernel_that_really_runs_there(everywhere):
    assert sorted(entry["hardware"] for entry in everywhere) == sorted(chip_names())
    assert [entry["time_us"] for entry in everywhere] == sorted(entry["time_us"] for entry in everywhere)
    for entry in everywhere:
        alone = perfsim.simulate(entry["kernel"], entry["hardware"], LOAD, model="llama-3-8b")
        assert (entry["time_us"], entry["bound"], entry["basis"]) == (alone.time_us, alone.bound, alone.basis)
        assert entry["total_us"] == pytest.approx(32 * alone.time_us) and not alone.what_if
    assert {own["hardware"] for own in everywhere if own["stand_in"]} == {"apple-m4", "ascend-910b", "kunpeng-lx2"}
    assert "Only attention is timed" in repr(everywhere)


def test_the_kernel_is_the_fastest_of_its_chips(everywhere):
    times = {k: perfsim.simulate(k, "h100", LOAD, model="llama-3-8b").time_us for k in ("fa2", "fa3", "flashinfer")}
    kernels = {entry["hardware"]: entry["kernel"] for entry in everywhere}
    assert kernels["h100"] == min(times, key=times.get)
    assert kernels["mi355x"] == kernels["mi300x"] == "amd-decode"


def test_chips_are_too_close_to_call_just_if_their_error_bars_overlap(everywhere):
    known = [entry for entry in everywhere if entry["typical_error_pct"]]
    bars = {e["hardware"]: [e["time_us"] * (1 + s * e["typical_error_pct"] / 100) for s in (-1, 1)] for e in known}
    answers = set()
    for entry in known:
        low, high = bars[entry["hardware"]]
        for name in bars.keys() - {entry["hardware"]}:
            answers.add(overlap := bars[name][0] <= high and low <= bars[name][1])
            assert (name in entry["too_close_to"]) == overlap
    assert answers == {True, False}


def test_the_largest_batch_fits_and_the_next_does_not(cli):
    def entry(batch):
        line = f"compare --model llama-3-8b --tp 2 --seq-kv 64k --hw l40s --kernel fa2 --params 80B --batch {batch}"
        return json.loads(cli(f"{line} --weight-dtype fp8 --json").stdout)[0]

    first = entry(1)
    most = (first["memory_bytes"] - 40 * 10**9) // (65536 * LLAMA_BYTES_A_TOKEN // 2)
    assert first["max_batch"] == most > 0
    assert entry(most)["fits"] and not entry(most + 1)["fits"]


def test_a_shared_prefix_is_stored_once_in_the_largest_batch():
    (entry,) = perfsim.compare("llama-3-8b", LOAD, "h100", kernels="fa3", shared_prefix=768, params="10B")
    tokens = (entry["memory_bytes"] - 20 * 10**9) // LLAMA_BYTES_A_TOKEN
    assert entry["max_batch"] == (tokens - 768) // 256


def test_without_weights_it_says_that_only_the_cache_is_counted(cli, tmp_path):
    config = {"num_attention_heads": 8, "num_key_value_heads": 8, "hidden_size": 1024, "num_hidden_layers": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "counts the cache alone" in cli("compare --model config.json --seq-kv 1k --hw a100").stdout
    assert "13.04 GiB of weights" in cli("compare --model config.json --seq-kv 1k --hw a100 --params 7B").stdout
    assert "13.04 GiB of weights" in " ".join(cli("run fa2 --model config.json --params 7B").stdout.split())


def test_every_built_in_model_knows_its_weights():
    models = [perfsim.simulate("flash", "mi300x", {"seq_kv": 16}, model=name).model for name in perfsim.model_names()]
    assert [model["name"] for model in models if not model["weights_bytes"]] == []


def test_a_model_that_fits_nowhere_is_an_answer(cli):
    shown = cli("compare --model llama-3.1-405b --seq-kv 1k --hw h100 --hw a100").stdout
    assert "fits on none of these chips" in shown and "Raise --tp" in shown


def test_a_price_is_for_each_of_the_devices():
    h100, a100 = perfsim.compare("llama-3-8b", LOAD, ["h100", "a100"], tp=2, price={"H100": "$3.60"})
    assert h100["dollars_per_million_tokens"] == pytest.approx(2 * 0.001 * h100["total_us"] / 8)
    assert a100["dollars_per_million_tokens"] is None


def test_a_latent_model_is_prefilled_in_the_expanded_form_and_a_sparse_one_sums_its_stages():
    (prefill,) = perfsim.compare("deepseek-v3", {"seq_q": 512, "causal": True}, "h100", tp=8)
    assert (prefill["mla_form"], prefill["workload"]["head_dim"]) == ("expanded", 192)
    load = {"model": "deepseek-v3.2", "batch": 2, "seq_kv": 4096, "kv_dtype": "fp8", "page_size": 64}
    (sparse,), alone = perfsim.compare(None, load, "h100"), perfsim.simulate("flashmla", "h100", load)
    assert sparse["kernel"] == "flashmla" and sparse["time_us"] == alone.model["layer_us"] > alone.time_us


def test_tuning_gains_without_a_rebuild():
    plain, tuned = (perfsim.compare("llama-3-8b", {"seq_kv": 2048}, "wormhole-n150", tune=t)[0] for t in (0, 1))
    assert tuned["time_us"] < 0.98 * plain["time_us"]
    assert not any("rebuild" in note for note in tuned["notes"])


def test_a_varied_load_shows_where_the_winner_changes(cli, tmp_path):
    line = (
        "compare --model llama-3-8b --hw h100,mi300x --kernel fa3,aiter-v3 --seq-kv 64k --vary batch=1,16 --out w.svg"
    )
    assert "changes from h100 at batch=1 to mi300x at batch=16" in cli(line).stdout
    assert "mi300x" in (tmp_path / "w.svg").read_text()


def test_two_varied_keys_draw_a_map_of_winners():
    found = perfsim.compare(
        "llama-3-8b", hardware="a100", kernels="fa2", vary={"batch": [1, 8], "seq_kv": [64, "128k"]}
    )
    assert sorted(text.get_text() for text in perfsim.plot.winners(found).texts)[-4:] == [*["a100"] * 3, "no room"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare --seq-kv 1k", "needs a model"),
        (f"{LLAMA} --hw h1000", "Unknown chip 'h1000'"),
        (f"{LLAMA} --hw h100 --price a100=1", "not compared"),
        (f"{LLAMA} --hw h100 --price h100=free", "dollars an hour"),
        (f"{LLAMA} --hw h100 --price h100=-1", "dollars an hour"),
        (f"{LLAMA} --params 70", "like 70B"),
        (f"{LLAMA} --weight-dtype fp7", "fp7"),
        (f"{LLAMA} --tp 3", "does not divide"),
        (f"{LLAMA} --vary tile_kv=64,128", "Use sweep"),
        (f"{LLAMA} --hw a100 --kernel fa3", "No kernel runs this"),
        ("run flash --params 7B", "with no model"),
    ],
)
def test_bad_input_is_named(cli, line, message):
    assert message in cli(line, 2).output
