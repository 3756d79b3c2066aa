import json
import warnings
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfsim
from perfsim._tools.claims.formula import Formula
from perfsim._tools.claims.page import page

CLAIM = {
    "kernel": "flash",
    "hardware": "wormhole-n150",
    "workload": {"heads_q": 16, "batch": 2},
    "vary": {"heads_kv": [4, 1], "seq_kv": [2048, 1024]},
    "measured": "dram_read_k + dram_read_v",
}
SMALL = {"kernel": "flash", "hardware": "h100", "workload": {"seq_kv": 256}}
ONLY_ONE = {"only_when": {"batch": 1}, "expect": "holds only when"}
NOT_HOLDING = ("does not hold", "not reproduced")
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


def outcome(**keys):
    return perfsim.check_claims(SMALL | keys, jobs=1)[0]


@pytest.mark.parametrize(("key", "small", "large"), [("seq_kv", "1k", "2k"), ("kv_dtype", "float8_e4m3fn", "bfloat16")])
def test_only_when_takes_a_value_as_vary_spells_it(key, small, large):
    most = 128 * (1024 if key == "seq_kv" else 128) * 2
    found = outcome(vary={key: [small, large]}, measured="dram_read_k", at_most=most, only_when={key: small})
    assert (found.verdict, found.warnings) == ("holds only when", ())


def test_counting_refutes_and_the_verdict_is_a_sentence():
    wrong = outcome(claimed="K is 1 MB", measured="dram_read_k", formula=1e6, tolerance=0.05)
    assert (wrong.verdict, wrong.finding, wrong.passed) == ("does not hold", "does not hold", False)
    assert wrong.sentence == 'does not hold: claimed "K is 1 MB"; found 65,536, against 1,000,000; tolerance 5%.'


@pytest.mark.parametrize("measured", ["time_us", "tflops", "1 / dram_busy", "attention_us", "tokens_per_s"])
def test_a_prediction_cannot_refute(measured):
    slow = outcome(measured=measured, at_most=1e-9)
    assert (slow.verdict, slow.finding, slow.passed) == ("does not hold", "not reproduced", False)
    assert f"own error is about {slow.model_error_pct:.0f}% for flash on h100" in slow.sentence
    untimed = outcome(measured=measured, at_most=1e-9, hardware="apple-m4")
    assert "own error is unknown for flash on apple-m4 (basis: datasheet)" in untimed.sentence
    assert untimed.model_error_pct is None


def test_a_floor_is_no_prediction_and_counters_on_real_hardware_are_one():
    assert outcome(measured="floor_us", at_least=1e6).finding == "does not hold"
    assert outcome(measured="dram_read_k", formula=1, on_hardware=True).finding == "not reproduced"


def test_not_reproduced_keeps_the_released_json_and_status(cli):
    call = {"kernel": "aiter-v3", "workload": {"heads_q": 32, "heads_kv": 8, "seq_q": 1024, "timing": "host"}}
    error = perfsim.simulate(call["kernel"], None, call["workload"]).typical_error_pct
    for expect, expected, status in (("holds", "holds", 1), *((own, "does not hold", 0) for own in NOT_HOLDING)):
        Path("mine.json").write_text(
            json.dumps({"claim": call | {"measured": "time_us", "formula": 1, "expect": expect}})
        )
        (shown,) = json.loads(cli("claims mine.json --json", status=status).stdout)
        assert (shown["verdict"], shown["expected"], shown["finding"]) == ("does not hold", expected, "not reproduced")
    assert shown["model_error_pct"] == error > 0 and shown["basis"][0]["basis"] == "calibrated"
    assert f"The model's own error is about {error:.2g}% for aiter-v3 on mi300x." in shown["sentence"]
    assert not outcome(measured="dram_read_k", formula=1, expect="not reproduced").passed


def test_the_basis_and_notes_of_the_results_go_with_a_verdict():
    done = outcome(kernel="aiter-v3", config={"swizzle": True}, measured="requested_read_k", formula=65536)
    assert done.finding == "holds" and done.to_dict()["what_if"]
    for text in (str(done), page([done]), json.dumps(done.to_dict())):
        assert "swizzle=true has no effect" in text and "This is a what-if" in text and done.basis[0].basis in text


def test_a_tensor_that_the_kernel_lacks_is_named_in_a_warning(cli):
    claim = {"kernel": "typhoon-mla", "workload": {"heads_q": 2, "seq_kv": 64}}
    claim |= {"measured": "dram_read_k", "at_most": "compulsory_bytes"}
    Path("mine.json").write_text(json.dumps({"claim": claim}))
    shown = cli("claims mine.json").stdout
    assert "mine-1: not tested" in shown and "With warnings: mine-1" in shown
    (warning,) = (line for line in shown.splitlines() if "no tensor 'k'" in line)
    assert {"q", "kv", "out", "w_uk"} <= set(warning.removesuffix(".").partition("it has ")[2].split(", "))
    assert "no tensor 'k'" in cli("claims mine.json --json").stderr
    with pytest.warns(UserWarning) as caught:
        perfsim.assert_claim(claim)
    assert "no tensor 'k'" in str(caught[0].message)
    assert not outcome(**claim | {"measured": "dram_read_kv"}).warnings


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"measured": "dram_read_kv", "formula": "dram_write_kv"}, "does not occur"),
        ({"measured": "noc_read_k / seq_kv", "at_most": 1}, "no level 'noc'"),
        ({"measured": "time_us", "at_least": 0}, "no result could break it"),
        ({"measured": "time_us", "at_most": 1e30}, "no result could break it"),
        ({"measured": "time_us", "at_least": 50, "tolerance": 1}, "no result could break it"),
        ({"measured": "dram_busy", "at_most": 1}, "no result could break it"),
        ({"measured": "dram_read_k", "formula": "dram_read_k"}, "no result could break it"),
        ({"measured": "dram_read_k", "at_most": "dram_read_k + dram_read_v"}, "no result could break it"),
        ({"measured": "seq_kv * head_dim", "formula": 32768}, "no result could break it"),
        ({"measured": "dram_read_k", "formula": "seq_kv * 7", "workload": {"seq_kv": 0}}, "any work"),
        ({"measured": "baseline_time_us / time_us", "formula": 1, "baseline": {"heads_kv": "heads_q"}}, "same call"),
        ({"measured": "time_us", "at_least": "1e9 * (batch - 1)", "vary": {"batch": [1, 2]}} | ONLY_ONE, "break it"),
    ],
)
def test_a_claim_that_cannot_fail_is_not_tested(keys, why):
    done = outcome(**keys)
    assert (done.finding, done.passed) == ("not tested", True) and done.verdict.startswith("holds")
    assert why in " ".join(done.warnings) and done.sentence.startswith("not tested")


@pytest.mark.parametrize(
    "keys",
    [
        {"measured": "dram_write_k", "formula": 0},
        {"measured": "time_us", "at_least": "floor_us"},
        {"measured": "dram_read_k + dram_read_v", "at_least": 1},
        {"measured": "ceil(dram_read_k)", "at_least": 1},
        {"measured": "tile_kv", "at_most": 256},
        {"measured": "check_passed", "formula": 1, "check": True},
        {"measured": "baseline_flops / flops", "at_least": 1, "baseline": {"seq_kv": 512}},
        {"measured": "requested_write_partial", "at_most": 1e6, "vary": {"splits": [1, 2]}},
    ],
)
def test_a_claim_that_could_fail_holds_with_no_warning(keys):
    with warnings.catch_warnings(action="error", category=UserWarning):
        perfsim.assert_claim(SMALL | keys)


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"measured": "dram_read_k + dram_read_kv", "formula": 65536}, "no tensor 'kv'"),
        ({"measured": "dram_write_scores", "formula": 0}, "no tensor 'scores'"),
        ({"measured": "baseline_flops / flops", "at_most": 3, "baseline": {"seq_kv": 512}}, "made no difference"),
        (
            {"measured": "flops", "at_least": 1, "vary": {"batch": [2, 3]}, "only_when": {"batch": 1}},
            "only_when has no",
        ),
    ],
)
def test_a_claim_that_is_weaker_than_it_looks_holds_with_a_warning(keys, warning):
    done = outcome(**keys)
    assert done.finding == "holds" and [warning in own for own in done.warnings] == [True]


def test_a_range_holds_only_if_both_ends_are_reached():
    keys = {"vary": {"seq_kv": [128, 192, 256]}, "measured": "dram_read_k / 32768", "over": "range", "at_least": 1}
    assert outcome(**keys, at_most=2).finding == "holds"
    assert "found 1 to 2 as the range of 3 cases, against 1 to 3" in outcome(**keys, at_most=3).sentence
    assert not outcome(**keys, at_most=3).passed
    with pytest.raises(perfsim.InputError, match="both of its ends"):
        outcome(**keys)


def test_a_users_text_stays_text_on_the_page():
    text = page([outcome(name="a`b", claimed="<b>*x*</b>\n# [y](z)", measured="dram_read_k", formula=65536)])
    assert text.endswith("\n") and """- `a'b` **holds**: claimed "\\<b>\\*x\\*\\</b> # \\[y\\](z)"; found""" in text


@pytest.mark.slow
def test_the_built_in_verdicts_are_as_recorded_none_is_in_doubt_and_their_page_is_current(cli):
    done = cli("claims --markdown")
    assert "Warning: " not in done.stderr
    assert done.stdout == (Path(__file__).parents[2] / "docs/claims.md").read_text()
