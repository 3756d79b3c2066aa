import json

import networkx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfsim
from hwspecs import InputError, chip_names, chip_schema, load_chip, save_chip
from hwspecs._catalog import figures
from hwspecs.support.units import BANDWIDTH, DURATION, SIZE


def test_there_are_nineteen_chips():
    assert len(chip_names()) == 19


@pytest.mark.parametrize("name", chip_names())
def test_every_figure_in_a_file_has_a_source(name):
    import tomllib
    from importlib.resources import files

    from hwspecs._catalog import _leaves

    chip = load_chip(name)
    written = dict(_leaves(tomllib.loads((files("hwspecs") / "chips" / f"{name}.toml").read_text())))
    assert [path for path in figures(chip) if path in written and chip.source(path) is None] == []


@pytest.mark.parametrize("suffix", ["toml", "yaml", "json"])
@pytest.mark.parametrize("name", ["h200", "wormhole-n150", "ascend-910b"])
def test_a_starting_file_is_the_same_chip(name, suffix, tmp_path):
    save_chip(load_chip(name), path := tmp_path / f"mine.{suffix}")
    assert load_chip(path) == load_chip(name)


@pytest.mark.parametrize(
    ("name", "tflops"), [("a100", 312), ("mi300x", 1307), ("wormhole-n150", 131), ("ascend-910b", 354)]
)
def test_peak_rates_are_the_published_ones(name, tflops):
    assert round(load_chip(name).peak_flops() / 1e12) == tflops


def test_gb_is_not_gib():
    assert (SIZE.parse("1 GB"), SIZE.parse("1 GiB"), BANDWIDTH.parse("288GB/s")) == (1e9, 2**30, 288e9)


def test_a_quantity_may_be_pasted_with_any_kind_of_space():
    assert SIZE.parse("\t12\N{NO-BREAK SPACE}GiB ") == SIZE.parse("12\N{THIN SPACE}GiB") == 12 * 2**30


@given(st.text(max_size=30) | st.from_regex(r"\d{1,30}(\.\d+)?(e-?\d{1,3})? ?[kMGTu]?i?[Bbs](/s)?", fullmatch=True))
def test_any_text_is_a_quantity_or_a_clear_error(text):
    for dimension in (SIZE, BANDWIDTH, DURATION):
        try:
            value = dimension.parse(text)
        except InputError as error:
            assert dimension.example in str(error)
        else:
            assert dimension.parse(dimension.format(value)) == pytest.approx(value)


def test_the_noc_is_two_one_way_tori_on_the_real_floor_plan():
    noc = load_chip("wormhole-n150").noc
    graph = noc.graph()
    assert list(dict(graph.nodes(data="kind")).values()).count("core") == 64
    assert networkx.is_strongly_connected(graph)
    assert [link[2] for link in noc.route("reads", (0, 11), (2, 1))] == [(1, 11), (2, 11), (2, 0), (2, 1)]
    assert len(noc.route("reads", (2, 1), (1, 1))) == 9
    assert all(graph.has_edge(a, b, key) for key, a, b in noc.route("writes", (9, 9), (5, 2)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'base = "h100"\ndram.bandwith = "2 TB/s"',
            r"mine.toml: unknown field 'dram.bandwith'. Did you mean 'bandwidth'",
        ),
        ('base = "h100"\ndram.bandwidth = 2000', r"mine.toml: dram.bandwidth: 2000 is not a bandwidth.*GB/s"),
        ('base = "wormhol-n150"', "Did you mean 'wormhole-n150'"),
        ('base = "h101"', "Choose from: .*h100"),
        ('base = "mine.toml"', "in a circle"),
        ('schema = 2\nbase = "h100"', "Upgrade perfsim"),
        ("cores = 4", "'clock' is missing"),
        ("a = " + "[" * 5000 + "]" * 5000, "nested more than 32"),
    ],
    ids=range(8),
)
def test_a_mistake_names_the_file_and_the_field(text, message, tmp_path):
    (path := tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_chip(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_chip_file_may_come_from_any_editor(encoding, tmp_path):
    (path := tmp_path / "fast.toml").write_bytes(
        'base = "H100"\r\n[dram]\r\nbandwidth = "6704 GB/s"\r\n'.encode(encoding)
    )
    workload = {"batch": 16, "heads_q": 8, "seq_kv": "8k"}
    fast, usual = perfsim.simulate("flash", path, workload), perfsim.simulate("flash", "h100", workload)
    assert fast.floor_us == pytest.approx(usual.floor_us / 2)
    assert fast.time_us < 0.9 * usual.time_us


def test_what_a_user_sets_is_never_replaced_by_a_fitted_figure():
    times = [perfsim.simulate("flash", load_chip("h100", {"overheads.launch": f"{n} us"})).time_us for n in (10, 50)]
    assert times[1] - times[0] == pytest.approx(40, abs=0.1)


def test_the_schema_accepts_whole_files_and_changes(tmp_path):
    jsonschema = pytest.importorskip("jsonschema")
    save_chip(load_chip("mi300x"), path := tmp_path / "chip.json")
    jsonschema.validate(json.loads(path.read_text()), chip_schema())
    jsonschema.validate({"base": "h100", "dram": {"bandwidth": "2 TB/s"}}, chip_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"base": "h100", "drma": {}}, chip_schema())


@pytest.mark.parametrize(
    ("chip", "format", "mode", "unit", "rate"),
    [
        ("h100", "bf16", "mma", "tensor", 2576),
        ("h100", "fp8", "mma", "tensor", 5152),
        ("h100", "fp64", "mma", "cuda", 256),
        ("h100", "bf16", "fma", "cuda", 256),
        ({"base": "h100", "units.tensor.rates.matmul/mma": "2000 FLOP/cycle"}, "fp8", "mma", "tensor", 4000),
        ("wormhole-n150", "bfp8", "lofi", "matrix", 4096),
        ("wormhole-n150", "fp32", "lofi", "matrix", 1024),
    ],
)
def test_a_type_keeps_its_own_rate_in_a_mode(chip, format, mode, unit, rate):
    assert load_chip(chip).rate("matmul", format, mode)[:2] == (unit, rate)


def test_plans_follow_the_features_that_a_chip_declares():
    def backend(changes):
        return perfsim.simulate("flashinfer", load_chip("h100", changes), {"seq_q": 128}).config["backend"]

    assert [backend({}), backend({"features": ["warps"]})] == ["fa3", "fa2"]
    with pytest.raises(InputError, match=r"features.0 is 'wgmma'"):
        load_chip("h100", {"features": ["wgmma"]})


def test_a_changed_chip_with_no_features_of_its_own_has_those_that_its_changes_imply():
    assert load_chip("a100", {"units.tensor.shape": [64, 8, 16]}).features == ("warpgroups", "warps")
    assert load_chip(load_chip("h100", {"features": ["warps"]}), {"cores": 8}).features == ("warps",)
