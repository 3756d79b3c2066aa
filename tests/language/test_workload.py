import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernels_ref import InputError, Workload, load_kernel
from kernels_ref.problems.workload import parse_lengths
from perfsim._tools.tables import parse_settings


def test_defaults_follow_other_fields_even_after_a_change():
    w = Workload(heads_q=8, seq_q="1k", head_dim=64, dtype="float16")
    assert (w.heads_kv, w.seq_kv, w.head_dim_v, w.kv_dtype) == (8, 1024, 64, "fp16")
    assert w.replace(heads_q=4).heads_kv == 4


@pytest.mark.parametrize(
    ("fields", "keys"),
    [
        ({"seq_kv": "100|0|4K"}, (100, 0, 4096)),
        ({"seq_kv": "1.5k,2"}, (1536, 2)),
        ({"cur_pos": [127, -1]}, (128, 0)),
        ({"own_tokens": "10|20", "shared_prefix": "1k"}, (1034, 1044)),
    ],
)
def test_ways_to_give_lengths(fields, keys):
    assert (Workload(**fields).seq_kv, Workload(**fields).batch) == (keys, len(keys))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"heads_q": 6, "heads_kv": 4}, "not a multiple"),
        ({"batch": 3, "seq_kv": [1, 2]}, "lists 2 lengths, but batch is 3"),
        ({"seq_kv": 10, "shared_prefix": 20}, "less than shared_prefix"),
        ({"seq_kv": 10**12}, "16,777,216"),
        ({"seq_kv": "4,096"}, "one number or a list"),
        ({"seq_kv": 5, "cur_pos": 4}, "Keep one"),
        ({"head_dimm": 64}, "Did you mean 'head_dim'"),
        ({"dtype": "bf17"}, "Choose from: fp64, fp32, fp16, bf16"),
        ({"rope_dim": 64}, "does not take rope_dim"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(InputError, match=message):
        load_kernel("flash").pose(fields)


def test_vendor_spellings_of_config_keys():
    assert load_kernel("tt-decode").configure({"k_chunk_size": "1K"}).tile_kv == 1024


@given(st.text("0123456789kKm|,. -_[]e", max_size=20) | st.text(max_size=10))
def test_any_text_is_lengths_or_a_clear_error(text):
    try:
        lengths = parse_lengths(text)
    except InputError as error:
        assert str(error).endswith(".")
    else:
        assert all(type(n) is int for n in (lengths if isinstance(lengths, tuple) else [lengths]))


@given(
    st.lists(st.sampled_from(["tile_q", "splits", "reduce", "pack_gqa", "=", "=", ";", "64", "-1", "x", " "])).map(
        "".join
    )
)
def test_any_set_flag_is_a_config_or_a_clear_error(text):
    kernel = load_kernel("flash")
    try:
        assert isinstance(kernel.configure(parse_settings([text])), kernel.config)
    except InputError as error:
        assert "." in str(error) or "?" in str(error)
