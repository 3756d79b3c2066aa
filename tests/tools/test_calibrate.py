import csv
import json
import os
import time
from pathlib import Path

import pytest

import perfsim
from perfsim._profiles.constants import MOST_A_CHIP, MOST_A_GENERATION
from perfsim._profiles.profile import SHIPPED, load_profile
from perfsim._tools.calibration.cases import read_cases
from perfsim._tools.calibration.retime import Request, Values, retimer

CARD = 'base = "a100"\ncores = 12\nresident = 1\n'
TRUTH = {
    "figures": {"dram.efficiency": 0.7, "overheads.launch": "9 us"},
    "generations": {"flash-decode": {"constants": {"item": 9000}}},
}


def test_it_recovers_planted_constants_and_tests_on_other_rows(cli):
    Path("card.toml").write_text(CARD + 'dram.bandwidth = "100 GB/s"')
    truth = perfsim.Profile.parse({"chips": {"card": TRUTH}})
    vary = {"batch": [1, 3, 12, 24, 60], "seq_kv": [16, 100, 300, 1000, 2000]}
    perfsim.sweep("flash", "card.toml", {"heads_q": 2}, vary=vary, profile=truth).save("timed.csv")
    Path("timed.csv").write_text(Path("timed.csv").read_text().replace(",card,", ",card.toml,"))

    done = json.loads(cli("calibrate timed.csv --rows 15 --jobs 1 --out mine.toml --json").stdout)
    (suite,) = done["suites"]
    assert (suite["fitted_rows"], suite["held_out_rows"]) == (15, 10) and suite["mean_pct"] < 2
    values = {constant["name"]: constant["value"] for constant in done["constants"]}
    assert values["dram.efficiency"] == pytest.approx(0.7, abs=0.03)
    assert any("undetermined" in warning for warning in done["warnings"])

    before, after = (perfsim.validate("timed.csv", profile=p).suites[0].mean_pct for p in (None, "mine.toml"))
    assert after < 2 and before > 10
    result = perfsim.simulate("flash", "card.toml", {"heads_q": 2, "seq_kv": 500}, profile="mine.toml")
    assert (result.basis, result.typical_error_pct) == ("calibrated", round(suite["mean_pct"], 1))


def planted(truth, **vary):
    """A table of what a small card would measure, were these its constants."""
    Path("card.toml").write_text(CARD + 'caches.l2.capacity = "256 KiB"')
    profile = perfsim.Profile.parse({"chips": {"card": truth}})
    rows = perfsim.sweep("flash", "card.toml", {"heads_q": 1, "cache": "warm"}, vary=vary, profile=profile)
    return [
        {"kernel": "flash", "hardware": "card.toml", "cache": "warm"} | {key: row[key] for key in vary} | dict(row)
        for row in rows
    ]


def save(rows, *columns):
    with Path("timed.csv").open("w") as file:
        writer = csv.DictWriter(file, ["kernel", "hardware", "cache", *columns], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(row | {"hardware": "card.toml"} for row in rows)


@pytest.mark.slow
def test_with_enough_rows_the_start_makes_no_difference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(planted(TRUTH, batch=[1, 2, 3, 12, 13], seq_kv=[16, 40, 100, 200, 300, 600]), "batch", "seq_kv", "time_us")
    odd = perfsim.Profile.parse({"chips": {"card": {"figures": {"overheads.launch": "50 us"}}}})
    first, *others = (perfsim.calibrate("timed.csv", profile=start, jobs=1) for start in ("datasheet", odd))
    assert all((own.profile, own.suites) == (first.profile, first.suites) for own in others)
    (suite,) = first.suites
    assert suite["method"] == "5 folds" and suite["median_pct"] <= suite["p90_pct"] <= suite["worst_pct"] < 10


def test_a_fold_knows_nothing_of_the_rows_that_it_is_tested_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = planted(TRUTH, seq_kv=[16, 40, 100, 200, 300, 600])
    save([*rows, rows[0] | {"timing": "host", "time_us": rows[0]["time_us"] + 10}], "seq_kv", "timing", "time_us")
    (suite,) = perfsim.calibrate("timed.csv", jobs=1).suites
    assert suite["fitted_mean_pct"] < 3 and suite["worst_pct"] > 20  # only that row shows what a host's call costs


@pytest.mark.slow
@pytest.mark.parametrize(("counter", "number"), [("l2_hit_pct", "l2_hit_pct"), ("dram_read_bytes", "dram_read")])
def test_counters_alone_fit_the_cache(counter, number, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = {"figures": {"caches.l2.mirrored": 0.3, "caches.l2.protected": 0.6}}
    rows = planted(truth, seq_kv=list(range(300, 900, 20)))
    save([row | {counter: row[number]} for row in rows], "seq_kv", counter)
    figures = perfsim.calibrate("timed.csv", jobs=1).profile.chips["card"].figures
    assert figures == pytest.approx(truth["figures"], abs=0.12)


def test_a_worker_that_is_replaced_for_its_size_still_has_its_rows(tmp_path, recwarn):
    def grow():
        os.ballast = b"x" * 400_000_000
        time.sleep(1.1)  # loky looks once a second
        return os.getpid()

    table = tmp_path / "timed.csv"
    perfsim.sweep("flash", "a100", {"heads_q": 2}, vary={"seq_kv": list(range(100, 900, 100))}).save(table)
    request = Request(range(8), Values({}, {}))
    with retimer(read_cases(table).rows, jobs=2) as timer:
        before, (worker,) = timer.predict(request), timer._workers
        assert worker.submit(grow).result() != worker.submit(os.getpid).result()
        assert timer.predict(request).tolist() == before.tolist()
    assert not [warning for warning in recwarn if "leak" in str(warning.message)]


def test_the_shipped_profile_keeps_to_the_limits_on_constants():
    assert perfsim.Profile.load(SHIPPED) == load_profile(None)  # only this way checks their bounds
    for fit in load_profile(None).chips.values():
        assert not [path for path in fit.figures if path.endswith((".usable", "dram.dirty"))]
        assert len(fit.figures) <= MOST_A_CHIP == 10
        assert all(len(generation.constants) <= MOST_A_GENERATION == 8 for generation in fit.generations.values())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[chips.h100.figures]\n"dram.efficiency" = 7', "outside 0.5 to 0.98"),
        ('[chips.h100.figures]\n"dram.eficiency" = 0.9', "Did you mean 'dram.efficiency'"),
        ("[chips.h100.generations.fa3.constants]\nitem = -1", "outside 0"),
        ('[chips.h100.figures]\n"dram.dirty" = "much"', "should be a number, or a size"),
        ("schema = 2", "Upgrade perfsim"),
    ],
)
def test_a_bad_profile_is_refused(text, message, cli):
    Path("bad.toml").write_text(text)
    assert message in cli("run fa3 --profile bad.toml", status=2).stderr


def test_measure_writes_what_validate_and_calibrate_read(cli):
    pytest.importorskip("torch")
    cli("measure --device cpu --heads-q 2 --causal --vary seq_q=1,32 --vary seq_kv=64,256 --repeats 1 --out m.csv")
    with Path("m.csv").open() as file:
        assert [float(row["time_us"]) > 0 for row in csv.DictReader(file)] == [True] * 4
    assert "4 rows predicted" in cli("validate m.csv").stdout
    cli("calibrate m.csv --out m.toml")
    assert "m-chip" in perfsim.Profile.load("m.toml").chips
