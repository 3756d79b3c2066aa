"""A change to a chip takes effect, or the user is told why not."""

import json
import re
import shutil
from pathlib import Path

import pytest

from hwspecs import InputError, chip_names, load_chip, save_chip
from hwspecs.support.units import BANDWIDTH, CYCLES, DURATION, FREQUENCY, SIZE
from perfsim import simulate

DECODE = {"batch": 2, "heads_q": 8, "heads_kv": 2, "seq_kv": 1024}
PREFILL = {"heads_q": 4, "seq_q": 512}


def changed(kernel, chip, changes, workload=PREFILL, **options):
    return simulate(kernel, load_chip(chip, changes), workload, **options)


def unfelt(result):
    return [note for note in result.notes if "does not change this call's time" in note]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("memories.smem.capacity=1 KiB", "no memory 'smem'. It has shared, registers"),
        ("units.mxu.rates.matmul=1 FLOP/cycle", "no unit 'mxu'. It has tensor, cuda"),
        ("caches.l3.capacity=1 GiB", "no cache 'l3'. It has l2"),
        ("caches.l3=none", "no cache 'l3'. It has l2"),
    ],
)
def test_a_part_that_the_chip_lacks_is_refused(change, message, cli):
    assert message in cli(f"run flash --hw h100 --hw-set '{change}'", status=2).stderr


def test_a_part_can_be_added_as_that_refusal_says():
    with pytest.raises(InputError, match="set its holds, capacity"):
        load_chip("h100", {"memories.more.capacity": "1 MiB"})
    chip = load_chip("h100", {"memories.more.capacity": "1 MiB", "memories.more.holds": "scratch"})
    assert chip.capacity("scratch") == load_chip("h100").capacity("scratch") + 2**20


def test_a_files_memory_that_holds_nothing_still_loads_and_is_named():
    result = simulate("flash", {"base": "h100", "memories.smem.capacity": "1 KiB"})
    assert "memories.smem.capacity" in unfelt(result)[0]


@pytest.mark.parametrize(
    ("kernel", "chip", "path"),
    [
        ("flash", "h100", "units.tensor.rates.matmul"),
        ("fa2", "h100", "units.tensor.rates.matmul/bf16"),
        ("flash", "h100", "units.tensor.rates.matmul/fp8"),
        ("tt-prefill", "wormhole-n150", "units.matrix.rates.matmul"),
    ],
)
def test_a_rate_that_loses_names_the_one_to_set(kernel, chip, path):
    usual, lost = simulate(kernel, chip, PREFILL), changed(kernel, chip, {path: "16384 FLOP/cycle"})
    (note,) = unfelt(lost)
    assert lost.time_us == usual.time_us
    followed = changed(kernel, chip, {re.search(r"applies is (\S+)\.$", note)[1]: "64 FLOP/cycle"})
    assert followed.time_us > usual.time_us and not unfelt(followed)


@pytest.mark.parametrize(
    ("change", "acting"),
    [
        ({"overheads.host": "40 us"}, {"timing": "host"}),
        ({"overheads.graph": "9 us"}, {"timing": "graph"}),
        ({"port.lookup": "90 cycles"}, {"page_size": 1}),
    ],
)
def test_a_figure_out_of_play_says_when_it_counts(change, acting):
    idle, felt = (changed("flash", "h100", change, DECODE | more) for more in ({}, acting))
    assert unfelt(idle) and idle.time_us == simulate("flash", "h100", DECODE).time_us
    assert not unfelt(felt) and felt.time_us > simulate("flash", "h100", DECODE | acting).time_us


def test_a_file_may_hold_figures_for_other_calls_without_a_note():
    rates = {f"units.tensor.rates.matmul/{name}": "9000 FLOP/cycle" for name in ("bf16", "fp8")}
    assert simulate("flash", {"base": "h100", "overheads.host": "4 us", **rates}, PREFILL).notes == []


def test_a_figure_in_another_letter_case_is_pinned_too():
    times = {changed("flash", "h100", {path: "30 us"}).time_us for path in ("overheads.launch", "Overheads.LAUNCH")}
    assert len(times) == 1


@pytest.mark.parametrize(
    ("chip", "part"), [("h100", "caches.l2"), ("wormhole-n150", "noc"), ("h100", "units.tensor"), ("h200", "caches.l2")]
)
def test_a_part_can_be_removed(chip, part, cli):
    line = f"run flash --hw {chip} --heads-q 4 --seq-q 512 --json"
    usual, without = (json.loads(cli(line + more).stdout) for more in ("", f" --hw-set {part}=none"))
    assert without["time_us"] != usual["time_us"] and without["basis"] == "transferred"


def test_a_larger_cache_has_no_more_to_write_back():
    workload = {"model": "llama-3-8b", "batch": 8, "seq_kv": "8k"}
    usual, large = (changed("flash", "h100", own, workload) for own in ({}, {"caches.l2.capacity": "1 GiB"}))
    assert large.time_us <= usual.time_us * 1.001
    assert 0 < large.write_bytes("dram", "write_back") <= usual.write_bytes("dram", "write_back")


def test_write_backs_are_traffic_but_not_the_calls_own():
    cold, warm = (simulate("fa3", "h100", DECODE, {"splits": 1}, cache=cache) for cache in ("cold", "warm"))
    numbers = cold.numbers()
    assert 0 < numbers["dram_write_write_back"] <= numbers["dram_bytes"] and "write-back" in str(cold)
    assert numbers["dram_write"] == cold.write_bytes("dram") == cold.write_bytes("requested")
    assert warm.write_bytes("dram", "write_back") == 0


@pytest.mark.parametrize("name", chip_names())
def test_a_renamed_chip_gives_the_same_time(name, tmp_path):
    save_chip(load_chip(name), path := tmp_path / "chip.toml")
    path.write_text(re.sub(r"(?m)^(name|description) = .*", r'\1 = "mine"', path.read_text()))
    ways = [path, load_chip(name, {"name": "mine"}), load_chip(name).model_copy(update={"name": "mine"})]
    ways += [{"base": name, "name": "a100" if name != "a100" else "h100"}]
    results = [simulate("flash", chip, DECODE) for chip in ways]
    assert [own.time_us for own in results] == [pytest.approx(simulate("flash", name, DECODE).time_us)] * len(ways)


def test_a_chip_is_not_calibrated_by_taking_anothers_name():
    assert simulate("fa3", "h100", PREFILL).basis == "calibrated"
    assert simulate("fa3", {"base": "h200", "name": "h100"}, PREFILL).basis == "transferred"


def test_a_chip_that_version_0_1_saved_may_be_renamed_too(tmp_path):
    path = Path(shutil.copy(Path(__file__).parents[1] / "released/files/wormhole.yaml", tmp_path))
    path.write_text(path.read_text().replace("name: wormhole-n150", "name: mine"))
    mine, built_in = (simulate("tt-decode", chip, DECODE) for chip in (path, "wormhole-n150"))
    assert (mine.hardware, mine.time_us, mine.what_if) == ("mine", built_in.time_us, False)


@pytest.mark.parametrize(
    ("dimension", "text"),
    [
        (FREQUENCY, "5 mHz"),
        (DURATION, "3 m"),
        (DURATION, "3 n"),
        (DURATION, "3 Ms"),
        (SIZE, "4 mB"),
        (BANDWIDTH, "4 GB/"),
    ],
)
def test_a_unit_that_means_something_else_is_refused(dimension, text):
    with pytest.raises(InputError, match="is not a"):
        dimension.parse(text)


def test_letter_case_is_free_where_it_changes_no_meaning():
    assert {FREQUENCY.parse(f"5 {unit}") for unit in ("MHz", "mhz", "MHZ", "Mhz")} == {5e6}
    assert (DURATION.parse("3 MS"), DURATION.parse("3 S"), SIZE.parse("1 KB")) == (3e-3, 3, 1e3)
    assert (CYCLES.parse("1 cycle"), CYCLES.format(2)) == (1, "2 cycles")


@pytest.mark.parametrize(
    ("line", "offered"),
    [("flash --hw b100", "b200"), ("flash --hw mi350x", "mi355x"), ("flash --dtype fp4", "nvfp4"), ("fa5", "fa4")],
)
def test_another_model_number_is_not_taken_for_a_slip(line, offered, cli):
    message = cli(f"run {line}", status=2).stderr
    assert "Did you mean" not in message and offered in message


def test_the_remedy_for_an_unknown_chip_works(cli):
    cli(re.search(r"`perfsim\s+([^`]+)`", cli("run flash --hw b100", status=2).stderr)[1])
    cli("run flash --hw mine.toml")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("flash --hw ascend-910b --seq-q 128 --hw-set 'memories.L0C.capacity=100 KiB'", "memories.L0C.capacity"),
        ("tt-prefill --seq-q 256 --causal --hw-set 'noc.multicast=1 B/cycle'", "noc.multicast"),
        ("flash --hw-set noc=none", "noc"),
        ("flash --seq-q 256 --set pack_gqa=false --set tile_kv=64 --set stages=2", "pack_gqa=false"),
    ],
)
def test_run_names_each_setting_that_makes_no_difference(line, named, cli):
    notes = json.loads(cli(f"run {line} --json").stdout)["notes"]
    assert [note.split(" makes no difference")[0] for note in notes] == [named]


def test_a_setting_is_named_once_and_only_if_it_does_not_act(cli):
    line = "run flash --json --hw-set 'overheads.host=9 us' --hw-set 'overheads.launch=9 us' --hw-set name=mine"
    (note,) = json.loads(cli(line).stdout)["notes"]
    assert note.startswith("overheads.host does not change")


def test_the_users_exposed_share_wins_over_the_fitted_one():
    hidden, shown = (changed("fa3", "h100", {"exposed": share}).time_us for share in (0, 1))
    assert shown > 1.1 * hidden


def test_a_list_can_be_set_as_its_refusal_says(cli):
    assert "square brackets" in cli("run flash --hw-set units.tensor.shape=32,32,32", status=2).stderr
    assert "not a whole list" in cli("run flash --hw-set units.tensor.shape=[32,32", status=2).stderr
    chip = json.loads(cli("hw h100 --json --hw-set units.tensor.shape=[32,32,32] --hw-set features=[warps]").stdout)
    assert (chip["units"]["tensor"]["shape"], chip["features"]) == ([32, 32, 32], ["warps"])


def test_a_renamed_chip_is_described_with_the_constants_that_it_uses(cli):
    cli("hw wormhole-n150 --out wh.toml")
    Path("wh.toml").write_text(Path("wh.toml").read_text().replace('name = "wormhole-n150"', 'name = "mine"'))
    assert "tt-decode-2024" in cli("hw wh.toml").stdout
