"""A claim, and the files that hold claims."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from hwspecs.support.errors import InputError, shown, unknown
from hwspecs.support.files import FilePath, beside, check_version, read_table
from hwspecs.support.records import Model
from perfsim._tools.claims.formula import Formula

Verdict = Literal["holds", "holds only when", "does not hold", "cannot be checked"]
Expression = str | float

MAX_CLAIMS = 1_000
_PUBLISHED = Path(__file__).with_name("published")
_SUFFIXES = (".toml", ".yaml", ".yml", ".json")


class Claim(Model):
    """That `measured` equals `formula`, or keeps within bounds, in every case. docs/formulas.md has each key."""

    name: str = "claim"
    source: str = ""
    claimed: str = ""
    kernel: Any = None
    hardware: Any = None
    workload: dict[str, Any] = {}
    config: dict[str, Any] = {}
    vary: dict[str, Any] = {}
    cases: list[dict[str, Any]] = []
    baseline: dict[str, Any] = {}
    check: bool = False
    measured: Expression | None = None
    over: Literal["each", "max", "min", "mean", "geomean", "range"] = "each"
    formula: Expression | None = None
    at_most: Expression | None = None
    at_least: Expression | None = None
    tolerance: float = Field(0.0, ge=0)
    only_when: list[dict[str, Any]] | dict[str, Any] = []
    condition: str = ""
    unchecked: str = ""
    on_hardware: bool = False
    expect: Literal[Verdict, "not reproduced"] = "holds"
    note: str = ""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.unchecked and self.measured is None:
            return self
        if self.measured is None:
            raise ValueError("'measured' is missing. Add what to take from the result, such as \"dram_read_k\".")
        if (self.formula is None) == (self.at_most is None and self.at_least is None):
            raise ValueError("it needs either a 'formula', or bounds: 'at_most', 'at_least' or both.")
        if self.over == "range" and (self.at_least is None or self.at_most is None):
            raise ValueError("over = \"range\" needs both of its ends. Give 'at_least' and 'at_most'.")
        self.formulas()
        return self

    def formulas(self) -> dict[str, Formula]:
        given = {key: getattr(self, key) for key in ("measured", "formula", "at_most", "at_least")}
        return {key: Formula(source) for key, source in given.items() if source is not None}


class Published(Claim):
    """A built-in claim. A `probe` takes the place of a grid where more than a simulation is needed."""

    system: str
    probe: str = ""
    fitted: str = ""
    """For a claim about time: whether its figures were among those that the constants were fitted to."""


ClaimLike = Claim | Mapping[str, Any] | FilePath


@cache
def published() -> list[Published]:
    files = [read_table(path) for path in sorted(_PUBLISHED.glob("*.toml"))]
    return [Published.parse(file["all"] | claim, claim["name"]) for file in files for claim in file["claim"]]


def load_claims(sources: Iterable[ClaimLike]) -> list[Claim]:
    """Claims from dicts and files, and built-in ones by their name or their system's."""
    claims: list[Claim] = []
    for source in sources:
        if isinstance(source, Claim | Mapping):
            claims.append(Claim.parse(source, "claim"))
        elif str(source).lower().endswith(_SUFFIXES) or "/" in str(source):
            claims += _read(Path(source))
        else:
            name = str(source).strip().lower()
            found = [claim for claim in published() if name in (claim.name, claim.name.partition("-")[0])]
            if not found:
                raise unknown("claim", source, [claim.name for claim in published()])
            claims += found
    return claims


def _read(path: Path) -> list[Claim]:
    data = read_table(path)
    check_version(data, 1, path)
    for key in data.keys() - {"schema", "claim"}:
        raise InputError(f"{path}: unknown key {shown(key)} at the top. Start each claim with [[claim]].")
    entries = data.get("claim", [])
    entries = entries if isinstance(entries, list) else [entries]
    if not 1 <= len(entries) <= MAX_CLAIMS:
        raise InputError(
            f"{path} holds {len(entries):,} claims, but should hold 1 to {MAX_CLAIMS:,}, each under [[claim]]."
        )
    claims = []
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict):
            raise InputError(f"{path}: claim {number} is {shown(entry)}, but should be keys and values.")
        entry = entry | {"name": entry.get("name") or f"{path.stem}-{number}"}
        entry |= {key: beside(path, entry[key]) for key in ("kernel", "hardware") if isinstance(entry.get(key), str)}
        claims.append(Claim.parse(entry, f"{path}: claim {shown(entry['name'])}"))
    return claims
