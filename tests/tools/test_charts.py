import itertools
import json
import os
import re
import shutil
import subprocess
from html import escape
from pathlib import Path

import pytest
from matplotlib import pyplot

import perfsim
from perfsim import plot
from perfsim._pipeline import timeline_of
from perfsim._tools.charts.report import _sections

HOSTILE = r"<img src=x onerror=alert(1)> $\frac{ & _"


@pytest.fixture(scope="module")
def result():
    chip = perfsim.load_chip("wormhole-n150", {"name": HOSTILE})
    return perfsim.simulate("tt-decode", chip, {"batch": 2, "heads_q": 8, "heads_kv": 1, "seq_kv": "4k"})


@pytest.fixture(scope="module")
def rows():
    return perfsim.sweep("flash", workload={"heads_q": 8}, vary={"seq_kv": ["1k", "8k", "32k"], "tile_kv": [64, 1024]})


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.mark.parametrize("chart", ["roofline", "traffic", "timeline", "noc", "sweep", "heatmap"])
def test_a_chart_has_labelled_axes_and_no_overlapping_text(chart, result, rows):
    if chart in ("sweep", "heatmap"):
        ax = plot.sweep(rows, heatmap=chart == "heatmap")
    else:
        ax = getattr(plot, chart)(result if chart in ("timeline", "noc") else [result, rows])
    ax.figure.canvas.draw()
    assert ax.get_xlabel().endswith(")") and ax.get_ylabel()
    texts = [ax.title, ax.xaxis.label, ax.yaxis.label, *ax.texts, *(ax.get_legend().texts if ax.get_legend() else ())]
    boxes = [text.get_window_extent() for text in texts if text.get_text()]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_a_run_sits_at_its_counted_intensity_on_the_given_axes(result):
    ax = pyplot.subplots()[1]
    assert plot.roofline(result, ax=ax) is ax
    moved = result.read_bytes("dram") + result.write_bytes("dram")
    assert ax.lines[-1].get_xydata().tolist() == [[result.flops / moved, result.tflops]]


def words(text):
    return " ".join(text.split())


def legend_of(ax):
    return [words(text.get_text()) for text in ax.get_legend().texts]


def caption_of(ax):
    return words(ax.texts[-1].get_text())


def test_a_long_note_and_a_long_label_are_whole(result):
    note, label = " ".join(f"word{n}" for n in range(200)), " ".join(f"name{n}" for n in range(20))
    ax = plot.roofline(result.model_copy(update={"notes": [note]}), labels=[label])
    assert note in caption_of(ax) and label in legend_of(ax)[-1]


def test_a_flat_line_has_room_above_it(rows):
    flat = [rows[0] | {"seq_kv": n, "time_us": 100 + n / 100} for n in (1, 2)]
    low, high = plot.sweep(flat, x="seq_kv").get_ylim()
    assert low == 0 and 104 < high < 110


class TestRefusedPoints:
    @pytest.mark.parametrize("y", ["time_us", "tflops"])
    def test_they_are_off_the_scale_and_under_their_x(self, rows, y):
        ax = plot.sweep(rows, x="tile_kv", y=y)
        ax.figure.canvas.draw()
        crosses = [line for line in ax.lines if line.get_gid() == "refused"]
        places = [line.get_transform().transform(line.get_xydata())[0] for line in crosses]
        assert len({height for _, height in places}) == 3 and "refused" in legend_of(ax)
        for across, height in places:
            assert height < ax.bbox.y0 and ax.bbox.x0 < across < ax.bbox.x1
            assert across == pytest.approx(ax.transData.transform((1024, 1))[0])

    @pytest.mark.parametrize("heatmap", [False, True])
    def test_a_chart_tags_them_and_gives_the_whole_reason(self, rows, heatmap):
        ax = plot.sweep(rows, heatmap=heatmap)
        assert sum(text.get_text().endswith("E1") for text in ax.texts) == 3
        assert f"[E1] {rows[1]['error']}" in caption_of(ax)

    def test_a_table_and_a_report_give_the_whole_reason(self, rows, tmp_path):
        line = f"[E1] {rows[1]['error']}"
        assert [cells[-1] for cells in rows.table().rows] == ["", "[E1]"] * 3
        perfsim.report(rows, tmp_path / "r.html")
        assert line in repr(rows) and escape(line) in rows._repr_html_()
        assert escape(line) in (tmp_path / "r.html").read_text()

    def test_many_reasons_are_counted(self, rows):
        many = perfsim.Sweep(rows[1] | {"seq_kv": n, "error": f"Reason {n}."} for n in range(1, 51))
        assert "[E40] Reason 40." in many.summary() and "5 more reasons" in many.summary()
        assert "42 more reasons" in caption_of(plot.sweep([rows[0], *many]))

    def test_a_point_that_only_lacks_the_figure_is_not_refused(self):
        rows = perfsim.sweep("flash", ["h100", "wormhole-n150"], vary={"seq_kv": [64, 128]}, jobs=1)
        assert rows[-1]["l2_hit_pct"] is None and "refused" not in legend_of(plot.sweep(rows, y="l2_hit_pct"))


class TestRoofline:
    @pytest.mark.parametrize(
        ("changes", "dtype", "roof", "quoted"),
        [
            ({}, "bf16", "1,071 TFLOP/s for bf16 at 1,980 MHz", ["989"]),
            ({}, "fp8", "2,141 TFLOP/s for fp8 at 1,980 MHz", ["1,979"]),
            ({"cores": 66}, "bf16", "535 TFLOP/s for bf16 at 1,980 MHz", []),
            ({"clock": "1830 MHz", "name": "mine"}, "fp16", "989 TFLOP/s for fp16 at 1,830 MHz", []),
        ],
    )
    def test_a_roof_names_its_type_and_its_chips_clock(self, changes, dtype, roof, quoted):
        ax = plot.roofline(perfsim.simulate("fa3", perfsim.load_chip("h100", changes), {"dtype": dtype}))
        assert roof in legend_of(ax)[0] and "highest clock" in caption_of(ax)
        assert re.findall(r"data sheet gives (\S+) TFLOP/s for \w+, as it is for 1,830 MHz", caption_of(ax)) == quoted

    def test_a_sweep_names_no_clock_that_it_changed(self):
        rows = perfsim.sweep("flash", vary={"clock": ["1980 MHz", "3960 MHz"]}, jobs=1)
        usual, doubled = legend_of(plot.roofline(rows))[:2]
        assert "1,071 TFLOP/s for bf16 at 1,980 MHz" in usual and "2,141 TFLOP/s for bf16 calls, DRAM" in doubled

    def test_a_narrow_range_has_plain_ticks_between_the_decades(self):
        ax = plot.roofline(perfsim.simulate("fa3", "h100", {"heads_q": 8, "seq_q": "1k"}))
        ax.figure.canvas.draw()
        for axis in (ax.xaxis, ax.yaxis):
            low, high = axis.get_view_interval()
            ticks = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=True)
            shown = [label.get_text() for at, label in ticks if low <= at <= high]
            assert len(shown) >= 4 and all(re.fullmatch(r"[\d,.]+", label) for label in shown)
            assert not any(label.get_text() for label in axis.get_minorticklabels())


class TestTimeline:
    RAGGED = ("flash", "h100", {"heads_q": 8, "heads_kv": 1, "seq_kv": [256] * 40 + [4096] + [256] * 9}, {"splits": 1})

    @pytest.mark.parametrize("kept", [False, True])
    def test_it_has_the_core_that_ends_last(self, kept):
        found = perfsim.simulate(*self.RAGGED, timeline=kept)
        ax = plot.timeline(found, cores=4)
        assert [label.get_text() for label in ax.get_yticklabels()] == ["0", "1", "2", "* 40"]
        ends = [path.vertices[:, 0].max() for bars in ax.collections for path in bars.get_paths()]
        assert max(ends) == pytest.approx(found.time_us, rel=0.03)

    def test_one_that_stops_early_still_has_that_core(self):
        trace = timeline_of(perfsim.simulate(*self.RAGGED), most_spans=100)
        assert "stops" in trace.note and 40 in {span[0] for span in trace.spans}

    @pytest.mark.parametrize(
        ("kernel", "workload"),
        [
            ("fa3", {"heads_q": 16, "seq_q": "1k", "causal": True}),
            ("flash", {"heads_q": 8, "heads_kv": 1, "seq_kv": [300, 300, 5000, 900]}),
            ("tt-decode", {"batch": 3, "heads_q": 8, "heads_kv": 1, "seq_kv": "4k"}),
        ],
    )
    def test_few_cores_end_each_launch_when_all_do(self, kernel, workload):
        def ends(trace):
            items = sorted((span[4], span[5].split(": ")[0]) for span in trace.spans if span[2] == "item")
            return {launch: end for end, launch in items}

        found = perfsim.simulate(kernel, workload=workload)
        every, few = timeline_of(found), timeline_of(found, most_cores=3)
        assert not every.note and "cut to 3" in few.note and ends(few) == ends(every)

    @pytest.mark.parametrize(
        ("kernel", "config", "overlaps"), [("fa3", {}, True), ("tt-prefill", {"order": "blocked"}, False)]
    )
    def test_units_have_lanes_that_show_their_overlap(self, kernel, config, overlaps):
        workload = {"heads_q": 1, "heads_kv": 1, "seq_q": 128, "seq_kv": "2k"}
        found = perfsim.simulate(kernel, workload=workload, config=config)
        bars = {own.get_label(): own.get_paths() for own in plot.timeline(found, cores=1).collections}
        matrix, vector = ([path.get_extents() for path in bars[f"{unit} unit"]] for unit in ("matrix", "vector"))
        assert max(box.y1 for box in matrix) <= min(box.y0 for box in vector)
        together = sum(max(0, min(a.x1, b.x1) - max(a.x0, b.x0)) for a in matrix for b in vector)
        share = together / sum(box.width for box in vector)
        assert share > 0.2 if overlaps else share < 0.001

    def test_the_matrix_bars_add_up_to_the_flops_at_the_units_rate(self):
        found = perfsim.simulate("fa3", "h100", {"heads_q": 8, "seq_q": "1k"}, timeline=True)
        busy_us = sum(span[4] - span[3] for span in found.timeline.spans if span[2] == "matrix")
        assert busy_us == pytest.approx(found.flops_issued / 4096 / found.clock_mhz, rel=1e-3)


class TestSeveralSweeps:
    def test_a_report_has_a_section_for_each(self, rows, tmp_path):
        other = perfsim.sweep("fa3", vary={"batch": [1, 2]}, jobs=1, out=tmp_path / "b.csv")
        rows.save(tmp_path / "a.csv")
        perfsim.report([tmp_path / "a.csv", str(tmp_path / "b.csv")], tmp_path / "r.html")
        _, first, second = (tmp_path / "r.html").read_text().split("<h2>")
        assert first.startswith("Sweep of flash on h100 over seq_kv, tile_kv<") and rows.table().html() in first
        assert second.startswith("Sweep of fa3 on h100 over batch<") and other.table().html() in second
        assert first.count("<img") == second.count("<img") == 3

    def test_sweeps_stay_apart_and_loose_rows_part_where_their_keys_change(self, result, rows):
        other = perfsim.sweep("fa3", vary={"batch": [1, 2]}, jobs=1)
        assert list(_sections([rows, rows, result, other])) == [rows, rows, result, other]
        assert list(_sections(rows + other)) == [rows, other]

    def test_a_report_refuses_labels_that_name_no_run(self, rows, tmp_path):
        with pytest.raises(perfsim.InputError, match="more labels than runs, by 1"):
            perfsim.report(rows, tmp_path / "r.html", labels=list("abcd"))

    def test_a_chart_refuses_points_that_would_hide_each_other(self):
        both = [perfsim.sweep("flash", workload={"seq_kv": n}, vary={"batch": [1, 2]}, jobs=1) for n in (64, 128)]
        with pytest.raises(perfsim.InputError, match="Two different points have batch=1"):
            plot.sweep(both)


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_formats(suffix, start, result, cli):
    result.save("r.json")
    cli(f"plot traffic r.json --out chart.{suffix}")
    assert Path(f"chart.{suffix}").read_bytes().startswith(start)


def test_a_saved_result_never_runs_a_kernel_file(result, cli):
    Path("evil.py").write_text("open('ran', 'w')")
    result.model_copy(update={"kernel": "evil.py:K"}).save("r.json")
    assert "never runs a kernel file" in cli("plot timeline r.json --out t.png", status=2).stderr
    assert not Path("ran").exists()


class TestTrace:
    def test_slices_never_overlap_on_a_track_and_flows_are_the_tree(self, cli):
        found = json.loads(cli("run tt-decode --heads-q 8 --heads-kv 1 --seq-kv 4k --trace t.json --json").stdout)
        events = json.loads(Path("t.json").read_text())["traceEvents"]
        slices = sorted((e["tid"], round(e["ts"] * 1e3), round(e["dur"] * 1e3)) for e in events if e["ph"] == "X")
        assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in itertools.pairwise(slices))
        assert max(start + length for _, start, length in slices) / 1e3 == pytest.approx(found["time_us"], rel=0.05)
        assert [sum(e["ph"] == phase for e in events) for phase in "sf"] == [found["reduction_messages"]] * 2

    def test_a_large_one_is_cut_and_says_so(self, cli):
        assert (
            "cut to 2 of 132 cores" in cli("run flash --heads-q 8 --seq-q 2k --trace t.json --trace-cores 3,5").stdout
        )
        trace = json.loads(Path("t.json").read_text())
        assert {event["pid"] - 1 for event in trace["traceEvents"]} == {3, 5} and "cut" in trace["otherData"]["note"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs a browser")
def test_the_report_in_a_real_browser(result, rows, tmp_path):
    perfsim.report([result, rows], tmp_path / "report.html", title=HOSTILE)
    # The page allows no script, so a page around it does the looking.
    (tmp_path / "viewer.html").write_text(
        """<iframe src="report.html" width="1100" onload="const page = this.contentDocument;
        document.title = 'SEEN' + btoa(JSON.stringify([page.querySelector('h1').textContent,
        page.querySelector('h3').textContent, [...page.images].map(image => image.naturalWidth),
        page.documentElement.scrollWidth]))"></iframe>"""
    )
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--allow-file-access-from-files"]
    flags += [f"--user-data-dir={tmp_path}/profile", *["--no-sandbox"] * (os.geteuid() == 0), "--dump-dom"]
    dom = subprocess.run(
        ["chromium", *flags, (tmp_path / "viewer.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    import base64

    title, heading, widths, page_width = json.loads(base64.b64decode(re.search("<title>SEEN(.*?)<", dom.stdout)[1]))
    assert title == HOSTILE and HOSTILE in heading
    assert len(widths) == 7 and min(widths) > 500 and page_width <= 1100
