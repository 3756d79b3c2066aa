"""The shapes and types of one call, under the names that Python, tables and flags all use."""

import inspect
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hwspecs.support.errors import InputError, shown
from hwspecs.support.records import Model
from kernels_ref.ir.formats import FormatName

MAX_BATCH = 65_536
MAX_HEADS = 4_096
MAX_WIDTH = 16_384
MAX_LENGTH = 2**24

_LENGTH = re.compile(r"([-+]?\d[\d_]{0,24}(?:\.\d{0,12})?(?:e\+?\d{1,2})?)\s*([km]?)i?", re.ASCII | re.IGNORECASE)
_SPELLINGS = {
    "batch_size": "batch",
    "heads": "heads_q",
    "num_heads": "heads_q",
    "q_heads": "heads_q",
    "kv_heads": "heads_kv",
    "num_kv_heads": "heads_kv",
    "block_size": "page_size",
    "sliding_window": "window",
    "is_causal": "causal",
}
# A kernel has to say that it takes these.
FEATURES = ("top_k", "sinks", "attention_chunk")
# Other ways to give seq_kv.
RELATIVE_LENGTHS = ("cur_pos", "own_tokens")


def parse_length(value: object) -> int:
    """A whole number, which may be written like "8k" for 8192."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if match := _LENGTH.fullmatch(str(value).strip()):
        number = Fraction(match[1].replace("_", "").rstrip(".")) * 1024 ** " km".index(match[2].lower() or " ")
        if number.denominator == 1:
            return int(number)
    raise InputError(f"{shown(value)} is not a whole number. Write one like 4096 or 4k.")


def parse_lengths(value: object) -> int | tuple[int, ...]:
    """One length, or one for each sequence: a list, or text like "100|0|4k"."""
    if isinstance(value, str):
        if re.fullmatch(r"\s*[1-9]\d{0,2}(,0\d\d)+\s*", value):
            raise InputError(f"{shown(value)} could be one number or a list. Drop the commas, or use | for a list.")
        parts = re.split(r"[|,]", value.strip().strip("[]()"))
        value = parts if len(parts) > 1 else parts[0]
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        return parse_length(value)
    lengths = tuple(parse_length(part) for part in value)
    if not 1 <= len(lengths) <= MAX_BATCH:
        raise InputError(f"a list of {len(lengths):,} lengths is outside 1 to {MAX_BATCH:,}. Give one a sequence.")
    return lengths


def how_read(fields: Mapping[str, Any]) -> list[str]:
    """A note for each list of lengths that may have been meant as one number, with commas between its thousands."""
    return [
        f"{name} {text} was read as {text.count(',') + 1} sequences, of {text.replace(',', ' and ')} tokens. For one "
        f"length, write {text.replace(',', '')}; for the list without this note, {text.replace(',', '|')}."
        for name in ("seq_q", "seq_kv", *RELATIVE_LENGTHS)
        if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text := str(fields.get(name)).strip())
    ]


def _bounded_lengths(value: object) -> int | tuple[int, ...]:
    lengths = parse_lengths(value)
    for length in lengths if isinstance(lengths, tuple) else (lengths,):
        if not 0 <= length <= MAX_LENGTH:
            raise InputError(f"a length of {shown(length)} is outside 0 to {MAX_LENGTH:,}. Use one within that.")
    return lengths


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Whole = Annotated[int, BeforeValidator(parse_length)]
Length = Annotated[Whole, Field(ge=1, le=MAX_LENGTH)]
Lengths = Annotated[int | tuple[int, ...], BeforeValidator(_bounded_lengths)]
Heads = Annotated[Whole, Field(ge=1, le=MAX_HEADS)]
Width = Annotated[Whole, Field(ge=1, le=MAX_WIDTH)]
AnyCase = BeforeValidator(_lower)


def field_name(given: object) -> str:
    """A workload field or config key in its one spelling."""
    name = re.sub(r"[\s-]+", "_", str(given).strip().lower())
    return _SPELLINGS.get(name, name)


class Workload(Model):
    """One attention call. A field left out takes its default, which may follow another field or the kernel."""

    batch: Annotated[Whole, Field(ge=1, le=MAX_BATCH)] = Field(1, description="Sequences")
    heads_q: Heads = Field(1, description="Query heads")
    heads_kv: Heads = Field(1, description="KV heads (default: heads_q)")
    seq_q: Lengths = Field(1, description="Query tokens a sequence; 1 is decode. May be a list")
    seq_kv: Lengths = Field(1, description="Keys a sequence; 0 is an idle slot (default: seq_q). May be a list")
    head_dim: Width = Field(128, description="Key width")
    head_dim_v: Width = Field(128, description="Value width (default: head_dim)")
    dtype: FormatName = Field("bf16", description="Type of Q and the output; from fp8, some kernels write bf16")
    kv_dtype: FormatName = Field("bf16", description="Type of the cache (default: dtype)")
    causal: bool = Field(False, description="Query i sees seq_kv - seq_q + i + 1 keys")
    window: Length | None = Field(None, description="A query sees at most this many latest keys")
    scale: float | None = Field(None, gt=0, le=1e6, description="Softmax scale (default: 1/sqrt(key width))")
    softcap: float | None = Field(None, ge=1e-6, le=1e9, description="A tanh cap on scores")
    layout: Annotated[Literal["bhsd", "bshd"], AnyCase] = Field("bhsd", description="bhsd or bshd")
    page_size: Length | None = Field(None, description="Tokens a page of a paged cache")
    latent: bool = Field(False, description="V is the first head_dim_v columns of K (absorbed MLA)")
    shared_prefix: Annotated[Whole, Field(ge=0)] = Field(0, description="Leading keys stored once for all")
    kv_append: bool = Field(False, description="First append the new tokens' K and V to the cache")
    top_k: Length | None = Field(None, description="A query attends to at most this many selected keys")
    top_k_overlap: float = Field(
        0.0, ge=0, le=1, description="The share of a query's selected keys that the next selects too, beyond chance"
    )
    sinks: bool = Field(False, description="Each query head has a learned logit in its softmax")
    attention_chunk: Length | None = Field(None, description="A query sees only the keys of its chunk of this length")
    kv_lora_rank: Width | None = Field(None, description="MLA's latent width (typhoon-mla)")
    rope_dim: Width | None = Field(None, description="MLA's RoPE width (typhoon-mla)")
    max_model_len: Length | None = Field(None, description="The length of an output row (mqa-logits)")

    def __init__(self, **fields: Any) -> None:
        checked = self.parse(fields)
        for part in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"):
            object.__setattr__(self, part, getattr(checked, part))

    # Tells Pydantic not to call the __init__ above, which only swaps its errors for ours.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="wrap")
    @classmethod
    def _with_defaults(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(data, Mapping):
            return validate(data)
        given = validate(_absolute({field_name(k): v for k, v in data.items() if v is not None}))
        ragged = [len(part) for part in (given.seq_q, given.seq_kv) if isinstance(part, tuple)]
        following = {
            "batch": max(ragged, default=1),
            "heads_kv": given.heads_q,
            "seq_kv": given.seq_q,
            "head_dim_v": given.head_dim,
            "kv_dtype": given.dtype,
        }
        given.__dict__.update({k: v for k, v in following.items() if k not in given.model_fields_set})
        return given

    def given(self) -> dict[str, Any]:
        """The fields that were set, as opposed to defaults."""
        return {name: getattr(self, name) for name in type(self).model_fields if name in self.model_fields_set}

    def replace(self, **changes: object) -> "Workload":
        """A copy with some fields changed. Defaults follow the change."""
        return self.parse(merge_fields(self.given(), changes))

    @classmethod
    def own_fields(cls) -> set[str]:
        """Those that a subclass declares."""
        kinds = (kind for kind in cls.__mro__ if issubclass(kind, Workload) and kind is not Workload)
        return {name for kind in kinds for name in inspect.get_annotations(kind)} & cls.model_fields.keys()

    def as_built_in(self) -> Self:
        """Without the features whose names a subclass has declared again, for a meaning of its own."""
        unset = {name: Workload.model_fields[name].default for name in self.own_fields().intersection(FEATURES)}
        return self.model_copy(update=unset) if unset else self

    @property
    def queries(self) -> tuple[int, ...]:
        """Query tokens of each sequence."""
        return self.seq_q if isinstance(self.seq_q, tuple) else (self.seq_q,) * self.batch

    @property
    def keys_each(self) -> tuple[int, ...]:
        """Keys of each sequence."""
        return self.seq_kv if isinstance(self.seq_kv, tuple) else (self.seq_kv,) * self.batch

    @property
    def group(self) -> int:
        """Query heads on each KV head."""
        return self.heads_q // self.heads_kv

    def check(self) -> None:
        """Refuse fields that contradict each other. It waits until a kernel's defaults are in."""
        for name in ("seq_q", "seq_kv"):
            if isinstance(lengths := getattr(self, name), tuple) and len(lengths) != self.batch:
                raise InputError(f"{name} lists {len(lengths)} lengths, but batch is {self.batch}. Make them agree.")
        if self.heads_q % self.heads_kv:
            raise InputError(f"heads_q {self.heads_q} is not a multiple of heads_kv {self.heads_kv}. Make it one.")
        if self.latent and self.head_dim_v > self.head_dim:
            raise InputError(
                f"With latent, V is part of K, so head_dim_v {self.head_dim_v} cannot exceed head_dim "
                f"{self.head_dim}. Lower it."
            )
        for queries, keys in set(zip(self.queries, self.keys_each, strict=True)):
            if 0 < keys < self.shared_prefix:
                raise InputError(
                    f"seq_kv {keys} is less than shared_prefix {self.shared_prefix}, which it includes. "
                    "Raise it, or give own_tokens."
                )
            if self.kv_append and keys and queries > keys - self.shared_prefix:
                raise InputError(
                    f"kv_append adds {queries} tokens, but seq_kv has only {keys - self.shared_prefix} of its "
                    "own, new ones included. Raise seq_kv."
                )


WorkloadLike = Workload | Mapping[str, Any] | None


def merge_fields(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Workload fields, later layers winning. The three ways to give seq_kv replace one another."""
    merged: dict[str, Any] = {}
    for layer in layers:
        named = {field_name(name): value for name, value in layer.items()}
        if any(named.get(name) is not None for name in ("seq_kv", *RELATIVE_LENGTHS)):
            merged = {k: v for k, v in merged.items() if k not in ("seq_kv", *RELATIVE_LENGTHS)}
        merged |= named
    return merged


def given_fields(workload: WorkloadLike) -> dict[str, Any]:
    """The fields that the user set, whichever way the workload came."""
    if isinstance(workload, Workload):
        return workload.given()
    if workload is not None and not isinstance(workload, Mapping):
        raise InputError(f"The workload is {shown(workload)}, but should be a Workload or a dict of its fields.")
    return {name: value for name, value in merge_fields(workload or {}).items() if value is not None}


def _absolute(fields: dict[str, Any]) -> dict[str, Any]:
    ways = [name for name in ("seq_kv", *RELATIVE_LENGTHS) if name in fields]
    if len(ways) > 1:
        raise InputError(f"{' and '.join(ways)} each give the number of keys. Keep one.")
    if ways and ways[0] != "seq_kv":
        more = 1 if ways[0] == "cur_pos" else parse_length(fields.get("shared_prefix", 0))
        lengths = parse_lengths(fields.pop(ways[0]))
        fields["seq_kv"] = tuple(n + more for n in lengths) if isinstance(lengths, tuple) else lengths + more
    return fields
