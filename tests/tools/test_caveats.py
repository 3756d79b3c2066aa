"""Basis, what-if and notes go wherever a number goes."""

import json
from html import escape
from pathlib import Path

import pandas
import pytest
from matplotlib import pyplot

import perfsim
from perfsim import plot

# Its cache is larger than either chip's memory.
BIG = {"heads_q": 16, "batch": 64, "seq_kv": 256}
SMALL_MEMORY = {"dram.capacity": "1 MiB"}
LINE = "flashmla --heads-q 16 --batch 64 --seq-kv 256 --hw-set 'dram.capacity=1 MiB'"


@pytest.fixture(scope="module")
def result():
    return perfsim.simulate("flashmla", perfsim.load_chip("mi300x", SMALL_MEMORY), BIG)


@pytest.fixture(scope="module")
def rows():
    vary = {"batch": [32, 64]}
    return perfsim.sweep(
        "flashmla", "h100,mi300x", BIG, vary=vary, chip_changes=SMALL_MEMORY, baseline={"hw": "mi300x"}
    )


def squeezed(text):
    return "".join(text.split())


def has_all(text, result):
    assert result.what_if and len(result.notes) >= 2
    wanted = [f"{result.basis}, what-if", result.basis_detail, *result.notes]
    return all(squeezed(part) in squeezed(text) for part in wanted)


def test_a_sweeps_table_file_json_and_report(result, cli):
    assert has_all(cli(f"sweep {LINE} --hw h100,mi300x --out s.csv").stdout, result)
    listed = json.loads(cli(f"sweep {LINE} --hw h100,mi300x --json").stdout)
    for real, ported in (listed, pandas.read_csv("s.csv").to_dict("records")):
        assert (real["what_if"], ported["what_if"], ported["basis_detail"]) == (False, True, result.basis_detail)
        assert ported["notes"].split(" | ") == result.notes
    cli("report s.csv --out r.html")
    assert all(escape(note) in Path("r.html").read_text() for note in result.notes)


def test_a_speed_up_says_what_its_baseline_rests_on(rows, result):
    real = rows[1]
    assert not real["what_if"] and real["baseline_what_if"] and real["baseline_notes"].split(" | ") == result.notes
    table = rows.table()
    assert "what-if" in table.rows[1][table.columns.index("baseline's basis")]
    assert "what-if" not in table.rows[1][table.columns.index("basis")]
    for y, marked in (("speedup", True), ("time_us", False)):
        assert ("what-if" in plot.sweep(rows[:2], y=y).texts[-1].get_text()) == marked
    pyplot.close("all")


def test_the_notes_of_rows_that_the_table_has_no_room_for(rows, result):
    long = perfsim.Sweep([rows[0] | {"baseline_basis": None}] * 40 + [rows[3]])
    assert all(note in repr(long) for note in result.notes)


@pytest.mark.parametrize("chart", ["roofline", "traffic", "timeline", "noc", "sweep", "heatmap"])
def test_every_chart(chart, rows, result, monkeypatch):
    monkeypatch.setattr("perfsim._tools.charts.canvas._MOST_REMARKS", 100)
    if chart == "noc":
        result = result.model_copy(update={"noc": perfsim.simulate("tt-decode").noc})
    if chart in ("sweep", "heatmap"):
        ax = plot.sweep(rows, heatmap=chart == "heatmap")
        assert len(ax.patches) == 2 if chart == "heatmap" else "what-if" in ax.get_legend().texts[1].get_text()
    else:
        ax = getattr(plot, chart)(result)
    assert has_all(ax.texts[-1].get_text(), result)
    pyplot.close("all")


def test_a_chart_with_many_notes_shows_one_of_each_kind_and_counts_the_rest(rows):
    many = [rows[0] | {"batch": n, "notes": f"Warning: it takes {n} GiB.", "basis_detail": None} for n in range(1, 31)]
    many[-1]["notes"] = "Something else."
    caption = plot.sweep(many).texts[-1].get_text()
    assert "[batch=30] Something else." in caption and "19 more notes" in caption
    pyplot.close("all")


def test_the_tuners_list_covers_every_shape(cli):
    text = cli(
        f"tune {LINE} --hw mi300x --top 1 -j 1 --vary tile_kv=16 --set stages=2 --set splits=1 --out t.json"
    ).stdout
    assert has_all(text, perfsim.Result.load("t.json"))
    chip = perfsim.load_chip("h100", {"dram.capacity": "1 MiB"})
    best = perfsim.tune(
        "flash", chip, None, {"splits": 1, "stages": 2}, vary={"seq_kv": [4096, 8192], "tile_kv": [64]}, top=1, jobs=1
    )
    assert repr(best).count("exceeds") == 2


def test_a_released_sweep_says_that_it_has_no_notes():
    assert "kept no notes" in repr(perfsim.Sweep.load(Path(__file__).parents[1] / "released/files/sweep.csv"))


def test_an_axis_that_changes_nothing_is_named(cli):
    text = cli("sweep flash --vary 'dram.capacity=1 GiB,2 GiB' --vary seq_kv=64,1k --vary tile_kv=64,16k").stdout
    assert [line.split()[0] for line in text.splitlines() if "has no effect here" in line] == ["dram.capacity"]
    # With one key, the window matters only to the longer sequence.
    assert not perfsim.sweep("flash", vary={"seq_kv": [1, 1024], "window": [16, 512]}).no_effect
