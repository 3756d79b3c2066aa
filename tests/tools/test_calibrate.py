import csv
import json
import os
import time
from pathlib import Path

import pytest

import perfsim
from perfsim._folding.budget import DEFAULT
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


def test_a_worker_that_is_replaced_for_its_size_still_has_its_rows(tmp_path, recwarn):
    def grow():
        os.ballast = b"x" * 400_000_000
        time.sleep(1.1)  # loky looks once a second
        return os.getpid()

    table = tmp_path / "timed.csv"
    perfsim.sweep("flash", "a100", {"heads_q": 2}, vary={"seq_kv": list(range(100, 900, 100))}).save(table)
    requests = [Request(range(8), Values({}, {}), DEFAULT)]
    with retimer(read_cases(table).rows, jobs=2) as timer:
        (before,), (worker,) = timer.time(requests), timer._workers
        assert worker.submit(grow).result() != worker.submit(os.getpid).result()
        assert timer.time(requests)[0].tolist() == before.tolist()
    assert not [warning for warning in recwarn if "leak" in str(warning.message)]


def test_the_shipped_profile_keeps_to_the_limits_on_constants():
    assert perfsim.Profile.load(SHIPPED) == load_profile(None)  # only this way checks their bounds
    for fit in load_profile(None).chips.values():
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
