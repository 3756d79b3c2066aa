"""`validate`, on tables as spreadsheets save them."""

import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfsim
from perfsim._tools.calibration.cases import read_cases

CLEAN = """kernel,hardware,heads_q,seq_kv,dtype,causal,config,time_us
flash,h100,8,8192,bf16,false,splits=2;tile_kv=64,41.5
tt-decode,wormhole-n150,4,100|0|300,bf16,true,,1234.25
"""
MESSY = {
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": b"""sep=;
Kernel;HW;Heads Q;Seq KV;dtype;causal;config;Time (\xb5s)
flash;H100;8;8K;bfloat16;FALSE;"splits=2;k_chunk_size=64";41,5
tt-decode;wormhole-n150;4,0;100|0|300;bf16;TRUE;;1.234,25
""",
    "titles, gaps and extras": b"""Our timings, March,,,
,,,

notes, KERNEL ,hardware,heads-q,seq_kv,causal,config,time_us,,
"two
lines",flash,h100,8,8192,,splits=2; tile_kv=64,41.5,,
,,,,,,,,,
, tt-decode ,n150,4.0,100|0|300,1,,"1,234.25"
""",
}


def outcome(content, folder):
    (folder / "cases.csv").write_bytes(content)
    return [(p.predicted_us, p.case.time_us, p.error) for p in perfsim.validate(folder / "cases.csv").predictions]


@pytest.mark.parametrize("name", MESSY)
def test_a_messy_table_gives_the_same_as_a_clean_one(name, tmp_path):
    assert outcome(MESSY[name], tmp_path) == outcome(CLEAN.encode(), tmp_path)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('flash,"16,384",5', "row 3: seq_kv: '16,384' is ambiguous"),
        ("flash,8.000,5", "row 3: seq_kv: '8.000' is ambiguous"),
        ("flash,64,41,5", "row 3: it has 4 cells under 3 columns"),
        ("flash,64,fast", "row 3: time_us is 'fast'"),
        ("flush,64,5", "row 3: Unknown kernel"),
    ],
)
def test_a_bad_row_is_named_and_the_rest_go_on(row, message, tmp_path):
    found = outcome(f"kernel,seq_kv,time_us\nflash,64,5\n{row}\nflash,64,\n".encode(), tmp_path)
    assert message in found[1][2] and found[0][0] == found[2][0] > 0


def test_letter_case_does_not_split_a_suite(tmp_path):
    (path := tmp_path / "cases.csv").write_text("kernel,hardware\nflash,h100\nFLASH,H100\nMine.py,h100\n")
    assert [case.suite for case in read_cases(path).rows] == ["flash on h100", "flash on h100", "Mine.py on h100"]


def test_nor_does_any_other_spelling_across_tables(tmp_path):
    (tmp_path / "a.csv").write_text("suite,kernel,hardware\nMy Decode,flash,h100\n,tt-decode,n150\n")
    (tmp_path / "b.csv").write_text("suite,kernel,hardware\nMY  decode,flash,h100\n,TT_decode,wormhole-n150\n")
    suites = [case.suite for case in read_cases([tmp_path / "a.csv", tmp_path / "b.csv"]).rows]
    assert suites == ["My Decode", "tt-decode on n150"] * 2


def test_a_totals_row_is_not_a_case(tmp_path):
    (path := tmp_path / "cases.csv").write_text("name,seq_kv,time_us\na,64,5\nb,64,6\nTotal,128,11\n")
    assert ["total" in case.fault for case in read_cases(path, "flash").rows] == [False, False, True]


def test_an_unclosed_quote_is_refused(tmp_path):
    with pytest.raises(perfsim.InputError, match="row 2: a quote is never closed"):
        outcome(b'kernel,seq_kv,notes\nflash,64,"oops\nflash,128,fine\n', tmp_path)


def test_the_output_is_the_input_plus_predictions(cli):
    Path("cases.csv").write_text("label,kernel,seq_kv,time_us\n=cmd(),flash,1k,10\nb,flash,2k,\nc,nothing,1,1\n")
    assert "roofline" in cli("validate cases.csv --out out.csv --plot out.png").stdout
    with Path("out.csv").open() as file:
        first, second, third = csv.DictReader(file)
    assert first["predicted_basis"] == "transferred" and not third["predicted_basis"]
    assert list(first)[:8] == ["label", "kernel", "seq_kv", "time_us", "predicted_us", "floor_us", "error_pct", "error"]
    assert float(first["error_pct"]) == pytest.approx(10 * float(first["predicted_us"]) - 100)
    assert first["label"] == "'=cmd()" and second["predicted_us"] and not second["error_pct"] and third["error"]
    assert Path("out.png").stat().st_size > 10_000


@given(st.lists(st.sampled_from([*',;\t"\n\r\0 .#', "kernel", "time_us", "seq_kv", "flash", "1,5", "8k"]), max_size=30))
def test_any_text_is_a_table_or_a_clear_error(tmp_path_factory, pieces):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_text("".join(pieces))
    try:
        assert all(row.fault or row.kernel for row in read_cases(path).rows)
    except perfsim.InputError as error:
        assert "any.csv" in str(error)
