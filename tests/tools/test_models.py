"""Runs of a model: its totals, the flags beside it, and the advice. test_model_configs.py has the reader."""

import json
import re
import shlex

import numpy as np
import pytest

import perfsim
from kernels_ref.interface import load_kernel, prepare
from perfsim._request.advice import with_advice
from perfsim._request.case import read_case

SMALL = {"num_hidden_layers": 6, "hidden_size": 2048, "num_attention_heads": 32}
LLAMA = SMALL | {"model_type": "llama", "num_key_value_heads": 8}
MLA = SMALL | {"model_type": "deepseek_v3"}
COMPRESSED = SMALL | {"model_type": "deepseek_v4", "compress_ratios": [0, 128, 4, 128, 4, 4, 0], "index_topk": 64}


@pytest.fixture
def run(tmp_path):
    def simulate(config, kernel="flash", **workload):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return perfsim.simulate(kernel, "h100", workload, model=tmp_path)

    return simulate


def noted(result, words):
    return [note for note in result.notes if words in note]


@pytest.mark.parametrize(
    ("name", "kv_bytes"),
    [
        ("Meta-Llama-3-8B", 131_072),
        ("qwen3-4b", 147_456),
        ("gemma-2-27b", 376_832),
        ("falcon-7b", 8_192),
        ("falcon-180b", 163_840),
        ("kimi-k2", 70_272),
        ("deepseek-v3", 70_272),
        ("wan2.1-14b", 0),
    ],
)
def test_kv_bytes_a_token(name, kv_bytes):
    assert perfsim.simulate("flash", model=name).model["kv_cache_bytes"] == kv_bytes


def test_every_built_in_model_runs():
    assert all(perfsim.simulate("flash", model=name).time_us > 0 for name in perfsim.model_names())


def test_scales_and_caps():
    scales = [
        perfsim.simulate("flash", model=name).workload["scale"] for name in ("deepseek-v3", "kimi-k2", "gemma-2-27b")
    ]
    assert scales == pytest.approx([0.1352338, 0.1308608, 1 / 12])
    assert perfsim.simulate("flash", model="gemma-2-9b").workload["softcap"] == 50


def test_mla_is_one_latent_head_except_for_its_own_kernel():
    flash, typhoon = (perfsim.simulate(k, "h100", model="kimi-k2", tp=8).workload for k in ("flash", "typhoon-mla"))
    assert [flash[key] for key in ("heads_q", "heads_kv", "head_dim", "head_dim_v", "latent")] == [8, 1, 576, 512, True]
    assert [typhoon[key] for key in ("heads_q", "head_dim", "kv_lora_rank", "rope_dim")] == [8, 128, 512, 64]


def test_tp_repeats_a_kv_head_that_cannot_be_divided():
    workload = perfsim.simulate("flash", model="llama-3-70b", tp=16).workload
    assert (workload["heads_q"], workload["heads_kv"]) == (4, 1)
    with pytest.raises(perfsim.InputError, match="Use 1, 71"):
        perfsim.simulate("flash", model="falcon-7b", tp=2)


def test_the_total_counts_windowed_layers_as_such():
    full, windowed = (
        perfsim.simulate("flash", workload={"seq_kv": "8k"}, model="gpt-oss-20b", layer=n) for n in (None, 0)
    )
    assert (full.model["layer"], windowed.workload["window"]) == (1, 128)
    assert full.model["total_us"] == windowed.model["total_us"] == pytest.approx(12 * (full.time_us + windowed.time_us))
    assert full.model["kv_cache_bytes"] == 12 * (8192 + 128) * 2 * 8 * 64 * 2


def test_what_is_not_modelled_or_does_not_fit_is_said():
    assert "top-k" in perfsim.simulate("fa3", model="deepseek-v3.2").notes[0]
    notes = perfsim.simulate("flash", "n150", {"batch": 32, "seq_kv": "8k"}, model="llama-3-70b").notes
    assert "KV cache takes 80 GiB, which exceeds the 12 GiB" in notes[0]


def test_a_hub_id_is_fetched(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    (tmp_path / "config.json").write_text(json.dumps(SMALL | {"model_type": "llama"}))
    monkeypatch.setattr(hub, "hf_hub_download", lambda repository, file: tmp_path / file)
    assert perfsim.simulate("flash", model="someone/small").workload["heads_q"] == 32


def test_the_cache_follows_fields_that_override_the_model():
    sizes = [
        perfsim.simulate("flash", None, own, model="llama-3-8b").model["kv_cache_bytes"]
        for own in ({"heads_kv": 1}, {"head_dim": 64})
    ]
    assert sizes == [131_072 // 8, 131_072 // 2]


def test_an_indexer_has_a_cache_that_no_device_shares():
    sizes = [perfsim.simulate("flash", model="deepseek-v3.2", tp=tp).model["kv_cache_bytes"] for tp in (1, 8)]
    assert sizes == [61 * (576 + 128) * 2] * 2


def test_a_compressed_layer_keeps_its_window_its_rows_and_an_indexers(run):
    result = run(COMPRESSED, seq_kv="1030|0|100")
    window, by_128, by_4 = 128 + 100, 8, 257 + 25
    assert result.model["kv_cache_bytes"] == 2 * (512 * (6 * window + 2 * by_128 + 3 * by_4) + 128 * 3 * by_4)
    assert noted(result, "whose pooling is not timed")


@pytest.mark.parametrize(("layer", "keys"), [(0, 128), (1, 128 + 16), (2, 128 + 64)])
def test_a_compressed_layer_reads_its_rows_once_for_k_and_v(layer, keys, run):
    result = run(COMPRESSED, seq_kv="2k", layer=layer)
    assert result.flops == 2 * 32 * keys * (512 + 512)
    assert result.read_bytes("requested", "v") == 0


def test_arrays_that_give_a_compressed_layers_length_are_noted(run, tmp_path):
    run(COMPRESSED | {"head_dim": 16, "num_attention_heads": 2})
    arrays = {"q": np.ones((1, 2, 1, 16), np.float16), "k": np.ones((1, 1, 512, 16), np.float16)}
    bare, told = (
        perfsim.simulate("flash", None, own, model=tmp_path, layer=1, inputs=arrays) for own in ({}, {"seq_kv": 512})
    )
    assert noted(bare, "reads 132 keys. Give --seq-kv")
    assert not noted(told, "Give --seq-kv")
    assert all(bare.model[key] == told.model[key] for key in ("total_us", "kv_cache_bytes"))


def test_layers_that_share_a_cache_take_time_and_no_room(run):
    own, shared = (run(LLAMA | {"num_kv_shared_layers": n}, seq_kv=256).model for n in (0, 4))
    assert (shared["cache_layers"], shared["attention_layers"]) == (2, 6)
    assert (shared["total_us"], shared["kv_cache_bytes"]) == (own["total_us"], own["kv_cache_bytes"] // 3)


def test_the_indexers_kernel_runs_in_the_layers_that_have_one(run):
    config = MLA | {"model_type": "deepseek_v32", "indexer_types": ["full", "shared", "shared"] * 2}
    result = run(config, "mqa-logits", seq_kv=256)
    assert result.model["total_us"] == pytest.approx(2 * result.time_us)
    assert (
        result.model["kv_cache_bytes"] == run(config, seq_kv=256).model["kv_cache_bytes"] == 512 * (6 * 576 + 2 * 128)
    )
    with pytest.raises(perfsim.Refusal, match="Use --layer 0"):
        run(config, "mqa-logits", layer=1)
    assert run(COMPRESSED, "mqa-logits").model["layer"] == 2


def test_mla_may_have_no_rope_part(run):
    assert run(MLA | {"qk_rope_head_dim": 0}).workload["head_dim"] == 512
    with pytest.raises(perfsim.Refusal, match=r"RoPE part.*Use flash"):
        run(MLA | {"qk_rope_head_dim": 0}, "typhoon-mla")


class TestMlaForm:
    def test_expanded_prefill_is_quicker_and_keeps_the_same_cache(self, cli):
        line = "run fa3 --hw h100 --model deepseek-v3 --tp 8 --seq-q 1k --causal --json"
        absorbed = json.loads(cli(line).stdout)
        [advice] = re.findall(r"expanded form, 192/128.*add (.*)\.", " ".join(absorbed["notes"]))
        expanded = json.loads(cli(f"{line} {advice}").stdout)
        shape = [expanded["workload"][key] for key in ("heads_q", "heads_kv", "head_dim", "head_dim_v", "latent")]
        assert shape == [16, 16, 192, 128, False]
        assert expanded["workload"]["scale"] == absorbed["workload"]["scale"]
        assert expanded["flops"] * (576 + 512) == absorbed["flops"] * (192 + 128)
        assert expanded["time_us"] < absorbed["time_us"]
        assert expanded["model"]["kv_cache_bytes"] == absorbed["model"]["kv_cache_bytes"] == 1024 * 70_272
        assert "--mla-form" not in str(expanded["notes"])

    @pytest.mark.parametrize(("seq_q", "seq_kv", "prefill"), [(1, 1, 0), (4, 2048, 0), (16, 16, 1), (256, 1024, 1)])
    def test_the_form_that_servers_do_not_use_is_noted(self, seq_q, seq_kv, prefill, run):
        results = [run(MLA, seq_q=seq_q, seq_kv=seq_kv, tp=32, mla_form=form) for form in ("absorbed", "expanded")]
        assert [len(noted(result, "--mla-form")) for result in results] == [prefill, 1 - prefill]

    def test_it_can_be_varied(self):
        rows = perfsim.sweep("flash", vary={"mla_form": "absorbed,Expanded"}, model="kimi-k2", tp=8, jobs=1)
        assert rows.column("head_dim") == [576, 192]

    def test_where_it_has_no_effect_that_is_said(self, run):
        assert noted(run(LLAMA, mla_form="expanded"), "no effect")
        assert noted(run(MLA, "typhoon-mla", mla_form="expanded"), "no effect")
        assert noted(run(MLA, mla_form="expanded", head_dim=64), "whatever is given for --head-dim")
        with pytest.raises(perfsim.InputError, match="no model"):
            perfsim.simulate("flash", workload={"mla_form": "expanded"})


class TestFlagsBesideAModel:
    def test_a_window_reaches_every_total(self):
        result = perfsim.simulate("flash", None, {"seq_kv": "1k", "window": 256}, model="gpt-oss-20b")
        totals = result.model
        assert (totals["layer_kind"], totals["windowed_layers"]) == ("window of 256", 24)
        assert totals["total_us"] == pytest.approx(24 * result.time_us)
        assert totals["kv_cache_bytes"] == 256 * 49_152
        assert noted(result, "--window holds for every layer in the totals, though the model's have 128 or none")

    def test_a_window_can_be_turned_off(self):
        totals = perfsim.simulate("flash", None, {"seq_kv": "1k", "window": "off"}, model="gpt-oss-20b").model
        assert (totals["windowed_layers"], totals["kv_cache_bytes"]) == (0, 1024 * 49_152)

    def test_the_type_of_the_arrays_reaches_every_layer(self, run, tmp_path):
        config = LLAMA | {"sliding_window": 16, "sliding_window_pattern": 2}
        by_flags = run(config, seq_kv=64, dtype="fp64")
        arrays = {"q": np.ones((1, 32, 1, 64)), "k": np.ones((1, 8, 64, 64)), "v": np.ones((1, 8, 64, 64))}
        assert perfsim.simulate("flash", "h100", model=tmp_path, inputs=arrays).model == by_flags.model


class TestAdviceWorks:
    def warning(self, model, **workload):
        notes = perfsim.simulate("flash", "a100", {"seq_kv": "128k", "batch": 10} | workload, model=model).notes
        return "".join(note for note in notes if "KV cache takes" in note)

    def test_devices_are_advised_if_they_are_enough(self):
        [devices] = re.findall(r"raise --tp to (\d+)", self.warning("llama-3-70b", batch=4))
        assert not self.warning("llama-3-70b", batch=4, tp=devices)
        assert self.warning("llama-3-70b", batch=4, tp=int(devices) // 2)

    @pytest.mark.parametrize(
        ("model", "tp", "batch"), [("kimi-k2", 16, 10), ("llama-3-70b", 8, 20), ("llama-3-70b", 4, 20)]
    )
    def test_and_not_otherwise(self, model, tp, batch):
        warning = self.warning(model, tp=tp, batch=batch)
        assert "Lower the batch" in warning
        assert "--tp" not in warning
        assert not self.warning(model, tp=tp, batch=2)

    def test_a_device_count_divides_every_layer(self, run):
        config = LLAMA | {"num_attention_heads_per_layer": [48, 64] * 3, "head_dim": 64}
        for devices in (5, 24):
            with pytest.raises(perfsim.InputError, match=r"Use 1, 2, 4, 8, 16\."):
                run(config, tp=devices)
        assert run(config, tp=16).model["total_us"]

    def test_a_missing_key(self, cli, tmp_path):
        (tmp_path / "m.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 2, "head_dim": 64}))
        assert "Add it to the file, or drop --model" in cli("run flash --model m.json --heads-q 4", 2).stderr
        cli("run flash --heads-q 4")

    @pytest.mark.parametrize(
        ("kernel", "config", "given", "flags"),
        [
            ("flashmla", MLA | {"sliding_window": 64}, {}, "--window off"),
            ("typhoon-mla", MLA | {"sliding_window": 64}, {}, "--window off"),
            ("flashmla", MLA | {"sliding_window": 64, "attn_logit_softcapping": 9}, {}, "--window off --softcap off"),
            ("flashmla", MLA, {"mla_form": "expanded"}, "--mla-form absorbed"),
            ("aiter-v3", MLA, {"seq_q": 256}, "--mla-form expanded"),
        ],
    )
    def test_a_refusal_of_what_the_model_set(self, kernel, config, given, flags, cli, tmp_path):
        (tmp_path / "m.json").write_text(json.dumps(config))
        case = read_case(load_kernel(kernel), given, model="m.json")
        with pytest.raises(perfsim.Refusal, match=f"{flags}.$"):
            with_advice(case, lambda fields: prepare(kernel, None, fields))
        cli(f"run {kernel} --model m.json --seq-q {given.get('seq_q', 1)} {flags}")

    def test_a_refusal_of_another_layer(self, cli):
        line = "run aiter-v3 --model gemma-3-27b --seq-q 256 --json"
        refused = json.loads(cli(line).stdout)
        [advice] = re.findall(r"There is no total, as layer 0 .* add (--window off)", " ".join(refused["notes"]))
        assert refused["model"]["total_us"] is None
        assert json.loads(cli(f"{line} {advice}").stdout)["model"]["total_us"] > 0

    def test_no_flag_is_advised_that_would_fail(self):
        case = read_case(load_kernel("fa2"), {}, model="deepseek-v3")
        with pytest.raises(perfsim.Refusal, match=r"or flashinfer\.$"):
            with_advice(case, lambda fields: prepare("fa2", None, fields))


def test_the_models_command_shows_notes_and_layers(cli, tmp_path):
    listed = {row["name"]: row for row in json.loads(cli("models --json").stdout)}
    assert listed["deepseek-v3.2"]["kv_bytes_per_token"] == 61 * (576 + 128) * 2
    assert listed["deepseek-v4-pro"]["notes"][0] in cli("models").stdout
    (path := tmp_path / "m.json").write_text(json.dumps(LLAMA | {"num_kv_shared_layers": 4, "kv_bits": 2}))
    groups = json.loads(cli("models m.json --json").stdout)["groups"]
    assert [(own["layers"], own["cache"]) for own in groups] == [([0, 1], "its own"), ([2, 3, 4, 5], "layer 1's")]
    assert "kv_bits = 2" in cli(f"models {shlex.quote(str(path))}").stdout


def test_a_refusal_of_what_the_model_set_gives_the_flag_that_mends_it(cli):
    line = "run moonmath --model mistral-7b-v0.1 --heads-kv 32 --seq-q 64"
    assert "add --window off" in " ".join(cli(line, status=2).stderr.split())
    cli(line + " --window off")


def test_simulate_takes_the_form_of_mla():
    result = perfsim.simulate("flash", model="deepseek-v3", tp=8, mla_form="expanded")
    assert (result.workload["head_dim"], result.workload["head_dim_v"]) == (192, 128)
