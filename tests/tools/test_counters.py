"""Hit rates in results, and hardware counters in tables of cases."""

import json
from pathlib import Path

import pytest

import perfsim
from perfsim._tools.calibration.cases import read_cases

RELEASED = Path(__file__).parents[1] / "released" / "files"
SMALL = {"heads_q": 4, "heads_kv": 1, "seq_kv": 256}


def with_reads(caches, reads, **fields):
    """A saved result with other traffic: the bytes read at each level, and writes that must not count."""
    stored = json.loads((RELEASED / "alibi.json").read_text())
    stored["ceilings"]["bandwidth"] = dict.fromkeys(caches, 1.0)
    traffic = [{"level": at, "tensor": "k", "read_bytes": size, "write_bytes": 77} for at, size in reads.items()]
    return perfsim.Result.parse(stored | {"traffic": traffic} | fields)


def test_what_is_read_again_hits_and_what_is_streamed_does_not(cli):
    line = "run flash --hw h100 --heads-q 4 --heads-kv 1 --seq-kv 256 --set splits=1 --set pack_gqa="
    again, streamed = (json.loads(cli(f"{line}{packed} --json").stdout)["hit_pct"] for packed in ("false", "true"))
    assert 40 < again["l2"] <= 75 and streamed["l2"] < 5
    assert f"l2 {again['l2']:.1f}% of the bytes read" in cli(f"{line}false").stdout


def test_each_cache_is_judged_on_what_reaches_it_even_with_sorted_keys():
    result = with_reads(["dram", "infinity", "l2"], {"requested": 1000, "l2": 1000, "infinity": 400, "dram": 300})
    assert result.hit_pct == {"l2": 60, "infinity": 25}
    assert (result.numbers()["l2_hit_pct"], result.numbers()["infinity_hit_pct"]) == (60, 25)


def test_a_cache_that_nothing_reads_has_no_rate():
    result = with_reads(["l2", "infinity", "dram"], {"requested": 8, "l2": 8, "infinity": 0, "dram": 0})
    assert result.to_dict()["hit_pct"] == {"l2": 100, "infinity": None}
    assert "infinity_hit_pct" not in result.numbers() and "infinity is not read" in str(result)
    assert with_reads(["l2", "dram"], {}).hit_pct == {"l2": None}


def test_a_triton_launch_is_judged_on_its_sectors():
    reads = {"requested": 100, "sectors": 800, "l2": 800, "dram": 200}
    assert with_reads(["l2", "dram"], reads, triton_version="3.4").hit_pct == {"l2": 75}


def test_a_released_result_has_rates_and_saves_them(tmp_path):
    result = perfsim.Result.load(RELEASED / "alibi.json")
    result.save(path := tmp_path / "again.json")
    assert json.loads(path.read_text())["hit_pct"] == {"l2": pytest.approx(100 * (1 - 266_240 / 792_576))}
    assert perfsim.Result.load(path) == result
    cacheless = perfsim.Result.load(RELEASED / "relay.json")
    assert cacheless.hit_pct == {} and "cache hits" not in str(cacheless)


def test_sweeps_and_formulas_have_the_rates():
    gpu, cacheless = perfsim.sweep("flash", ["h100", "n150"], SMALL, {"pack_gqa": False}, jobs=1)
    assert gpu["l2_hit_pct"] == pytest.approx(100 * (1 - gpu["dram_read"] / gpu["l2_read"]))
    assert cacheless["l2_hit_pct"] is None
    claim = {"measured": "l2_hit_pct", "formula": "100 * (1 - dram_read / l2_read)", "tolerance": 1e-9}
    perfsim.assert_claim(kernel="flash", hardware="h100", workload=SMALL, config={"pack_gqa": False}, **claim)


def case(folder, column, cell, delimiter=","):
    time = "41.5" if delimiter == "," else "41,5"
    rows = [["kernel", "time_us", column], ["flash", time, f'"{cell}"']]
    (folder / "cases.csv").write_text("\n".join(map(delimiter.join, rows)))
    return read_cases(folder / "cases.csv").rows[0]


@pytest.mark.parametrize(
    ("column", "cell", "delimiter", "value"),
    [
        ("dram_read_bytes", "0", ",", 0),
        ("dram_read_bytes", "1,048,576", ",", 2**20),
        ("dram_read_bytes", "16,384", ",", 16_384),
        ("dram_read_bytes", "16.384", ";", 16_384),
        ("dram_read_bytes", "1 048 576 bytes", ";", 2**20),
        ("dram_read_bytes", "1,5E+09", ";", 1.5e9),
        ("DRAM write (bytes)", "1.125 MiB", ",", 9 * 2**17),
        ("dram_write_bytes", "2,5 Kbyte", ";", 2500),
        ("l2_hit_pct", "0", ",", 0),
        ("l2_hit_pct", "87,5 %", ";", 87.5),
        ("L2 hit pct", "12.125%", ",", 12.125),
    ],
)
def test_a_counter_is_read_as_it_is_typed(column, cell, delimiter, value, tmp_path):
    found = case(tmp_path, column, cell, delimiter)
    assert (list(found.counters.values()), found.fault) == ([value], "")


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        *(("dram_read_bytes", cell, "should be from 0 to") for cell in ("-1", "nan", "1e999", "8k", "3 Gb", "5%")),
        ("dram_write_bytes", "16.384", "is ambiguous"),
        *(("l2_hit_pct", cell, "from 0 to 100") for cell in ("100.5", "-1", "nan", "n/a", "5 MB")),
    ],
)
def test_a_bad_counter_is_named_with_its_row(column, cell, message, tmp_path):
    case(tmp_path, column, cell)
    (error,) = (row["error"] for row in perfsim.validate(tmp_path / "cases.csv", jobs=1).rows)
    assert all(part in error for part in (f"row 2: {column}", repr(cell), message))


def test_validate_compares_counters_and_takes_its_own_output(cli):
    result = perfsim.simulate("flash", "h100", SMALL, {"pack_gqa": False})
    time, read, written, hit = result.time_us, result.read_bytes(), result.write_bytes(), result.hit_pct["l2"]
    rows = [
        f"timed,h100,{time / 1.1},{read / 1.25},0,{hit + 4}",
        f"timed,h100,{time * 2},{read * 2},{written},",
        f"untimed,h100,,,,{hit - 3}",
        "untimed,n150,,,,50",
        "broken,nowhere,,5,5,5",
    ]
    header = "kernel,heads_q,heads_kv,seq_kv,config,suite,hardware,time_us,dram_read_bytes,dram_write_bytes,l2_hit_pct"
    Path("in.csv").write_text("\n".join([header, *(f"flash,4,1,256,pack_gqa=false,{row}" for row in rows)]))
    done = json.loads(cli("validate in.csv --jobs 1 --out out.csv --json").stdout)
    (suite,) = done["suites"]
    assert (suite["mean_pct"], suite["worst_pct"]) == pytest.approx((30, 50))
    assert [tuple(own.values()) for own in done["counters"]] == [
        pytest.approx(expected)
        for expected in [
            ("timed", "dram_read_bytes", "%", 2, 0, 37.5, 37.5, 47.5, 50),
            ("timed", "dram_write_bytes", "%", 1, 1, 0, 0, 0, 0),
            ("timed", "l2_hit_pct", "points", 1, 0, 4, 4, 4, 4),
            ("untimed", "l2_hit_pct", "points", 1, 1, 3, 3, 3, 3),
        ]
    ]
    predicted = [done["rows"][2][f"predicted_{name}"] for name in ("dram_read_bytes", "dram_write_bytes", "l2_hit_pct")]
    assert predicted == [read, written, hit]
    printed = " ".join(cli("validate out.csv --jobs 1 --out again.csv").output.split())
    assert Path("again.csv").read_text().replace("out.csv", "in.csv") == Path("out.csv").read_text()
    assert "timed 2 30.0 30.0 46.0 50.0" in printed and "untimed l2_hit_pct points 1 3.0" in printed
    assert "dram_write_bytes: 1 of 2 rows, where 0 was measured" in printed and "not read" not in printed
