import itertools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from matplotlib import pyplot

import perfsim
from perfsim import plot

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


def test_refused_points_are_shown(rows):
    assert "refused" in [text.get_text() for text in plot.sweep(rows).get_legend().texts]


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
    assert len(widths) == 5 and min(widths) > 500 and page_width <= 1100
