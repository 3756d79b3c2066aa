"""What a config's model_type says that its other keys do not."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from hwspecs.support.files import read_table


@dataclass(frozen=True)
class Family:
    name: str
    known: bool = True
    defaults: Mapping[str, Any] = field(default_factory=dict)
    causal: bool = True
    scale: float | None = None
    """The softmax scale, whatever the keys say."""
    sinks: bool = False
    """Each query head has a learned logit in its softmax."""
    attentions: int = 1
    """Attention layers in each of `num_layers`."""
    mixed: bool = False
    """Its layers are of several kinds, so the file has to say which is which."""
    expects: Sequence[str] = ()
    """Keys that its models have, for which no default is assumed."""
    ignores: Sequence[str] = ()
    """Keys that are harmless here, and may mean something else in other families."""
    note: str = ""


def find_family(name: str) -> Family:
    """By a model_type, or by the name of a model's class."""
    return _families().get(_plain(name)) or Family(name, known=False)


def _plain(name: str) -> str:
    """So that gemma3_text and Gemma3ForCausalLM are gemma3."""
    return re.sub(r"_text(_model)?$|for(causallm|conditionalgeneration)$|[_-]", "", name.lower())


@cache
def _families() -> dict[str, Family]:
    table = read_table(Path(__file__).with_name("families.toml"))
    return {
        _plain(name): Family(name, defaults=table["defaults"].get(name, {}), **table["rules"].get(name, {}))
        for name in (*table["plain"], *table["defaults"], *table["rules"])
    }
