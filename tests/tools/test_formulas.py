import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfsim
from perfsim._tools.claims.formula import Formula

CLAIM = {
    "kernel": "flash",
    "hardware": "wormhole-n150",
    "workload": {"heads_q": 16, "batch": 2},
    "vary": {"heads_kv": [4, 1], "seq_kv": [2048, 1024]},
    "measured": "dram_read_k + dram_read_v",
}
FILE = """
[[claim]]
name = "mha-bytes"
kernel = "flash"
workload = { heads_q = 4 }
vary = { heads_kv = [1, 2, 4], seq_kv = ["2k", 512] }
measured = "dram_read_k + dram_read_v"
formula = "2 * heads_q * seq_kv * head_dim * kv_dtype_bytes"
"""


def test_arithmetic():
    assert Formula("ceil(a / 3) + floor(log2(max(a, 2, 1))) - min(a % 4, 7 // 2) * -2 ** 2")({"a": 10}) == 4 + 3 + 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').getcwd()", "not allowed"),
        ("a.real", "not allowed"),
        ("[a for a in a]", "not allowed"),
        ("abs(a)", "calls 'abs'"),
        ("a ^ 2", r"written \*\*"),
        ("9 ** 9 ** 9 ** 9", "larger than the limit"),
        ("a ** a ** a ** a", "larger than the limit"),
        ("(-a) ** 0.5", "no real value"),
        ("1 / (a - 10)", "divides by zero"),
        ("b", "unknown name, 'b'"),
        ("-" * 500 + "a", "nested"),
        ("a + " * 1000, "over the limit"),
    ],
    ids=range(12),
)
def test_what_is_not_plain_arithmetic_is_refused(text, message):
    with pytest.raises(perfsim.InputError, match=message):
        Formula(text)({"a": 10})


@given(st.lists(st.sampled_from([*"a19.+-*/%(),e'\\\0 ", "**", "min", "log2", "ceil"]), max_size=14).map("".join))
def test_any_text_is_a_number_or_a_clear_error(text):
    try:
        assert isinstance(Formula(text)({"a": 3}), int | float)
    except perfsim.InputError as error:
        assert "formula" in str(error)


def test_equality_bounds_and_tolerance():
    perfsim.assert_claim(CLAIM, formula="2 * batch * heads_kv * seq_kv * head_dim * 2")
    perfsim.assert_claim(CLAIM, formula="4.1 * batch * heads_kv * seq_kv * head_dim", tolerance=0.03)
    perfsim.assert_claim(CLAIM, at_least="compulsory_bytes / 2", at_most="requested_read")
    with pytest.raises(AssertionError, match=r"heads_kv=1 seq_kv=1024: measured 1,048,576, expected 1,048,577"):
        perfsim.assert_claim(CLAIM, formula="4 * batch * heads_kv * seq_kv * head_dim + 1")


def test_a_baseline_may_follow_the_case_or_be_another_kernel():
    ratio = CLAIM | {"measured": "baseline_dram_read_k / dram_read_k"}
    perfsim.assert_claim(ratio, baseline={"heads_kv": "heads_q"}, formula="heads_q / heads_kv")
    perfsim.assert_claim(ratio, baseline={"kernel": "tt-decode"}, formula=1)


def test_a_failure_shows_the_smallest_case_and_exits_1(cli):
    Path("mine.toml").write_text(FILE)
    shown = cli("claims mine.toml", status=1).stdout
    assert "heads_kv=1 seq_kv=512: measured 262,144, expected 1,048,576 (ratio 0.25); 4 of 6 cases fail" in shown
    Path("mine.toml").write_text(FILE + 'only_when = { heads_kv = 4 }\nexpect = "holds only when"')
    assert json.loads(cli("claims mine.toml --json").stdout)[0]["detail"] == "heads_kv=4"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dram_read_v", "dram_raed_v", "Did you mean 'dram_read_v'"),
        ("formula =", "formular =", "Did you mean 'formula'"),
        ("[1, 2, 4]", "[1, 3]", "heads_kv=3"),
        ("[[claim]]", "schema = 9\n[[claim]]", "Upgrade perfsim"),
    ],
)
def test_a_mistake_in_the_file_exits_2(old, new, message, cli):
    Path("mine.toml").write_text(FILE.replace(old, new))
    assert message in cli("claims mine.toml", status=2).stderr


@pytest.mark.slow
def test_the_built_in_verdicts_are_as_recorded_and_their_page_is_current(cli):
    assert cli("claims --markdown").stdout == (Path(__file__).parents[2] / "docs/claims.md").read_text()
