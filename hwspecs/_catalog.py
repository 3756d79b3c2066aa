"""Finding chips by name or path, changing them, and writing them out."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from hwspecs._schema.chip import OVERRIDE, Cache, Chip
from hwspecs._schema.features import with_features
from hwspecs.support.errors import InputError, shown, unknown
from hwspecs.support.files import FilePath, check_version, read_table, write_text

_FOLDER = Path(__file__).parent / "chips"
_SUFFIXES = (".toml", ".yaml", ".yml", ".json")
_SPELLINGS = {
    "n150": "wormhole-n150",
    "wormhole": "wormhole-n150",
    "n300": "wormhole-n300",
    "p100a": "blackhole-p100a",
    "blackhole": "blackhole-p100a",
    "h800": "h100",
    "rtx-pro-6000-blackwell": "rtx-pro-6000",
    "rtx-pro-6000-server": "rtx-pro-6000",
    "mi355": "mi355x",
    "mi325": "mi325x",
    "910b": "ascend-910b",
    "ascend": "ascend-910b",
    "kunpeng": "kunpeng-lx2",
    "m4": "apple-m4",
}
_LABELS = ("schema", "name", "description", "architecture", "origin", "sibling", "same_cores", "sources", "pinned")
# A chip's named parts, and the least that a new one needs if it is to have an effect.
_PARTS = {
    "memories": ("memory", ("holds", "capacity")),
    "units": ("unit", ("kind", "rates")),
    "caches": ("cache", ("capacity", "bandwidth", "latency")),
}
# What version 0.1 wrote for figures that were wrong.
_CORRECTED = {
    name: {"memories.shared.reserved": "0 B", "dram.capacity": capacity}
    | ({"units.tensor.rates.matmul/mma": "4096 FLOP/cycle"} if name in ("h100", "h200") else {})
    for name, capacity in {"a100": "", "h100": "80 GiB", "h20": "", "h200": "141 GB", "l40s": "48 GiB"}.items()
}
_MAX_BASES = 8

ChipLike = Chip | FilePath | Mapping[str, Any]


def chip_names() -> list[str]:
    """The names of the built-in chips."""
    return list(_names())


def load_chip(chip: ChipLike, changes: Mapping[str, object] | None = None) -> Chip:
    """A chip from its name, its TOML, YAML or JSON file, or a dict of what such a file holds.

    `changes` maps dotted paths to new values, as in {"dram.bandwidth": "2 TB/s"}.
    """
    if isinstance(chip, Mapping):
        found = _from_table({"name": "custom"} | dict(chip), "The chip", Path(), 0)
    else:
        found = chip if isinstance(chip, Chip) else _find(str(chip), Path(), 0)
    if changes:
        found = _overridden(found, _nested({path: _listed(path, value) for path, value in changes.items()}))
    for key in ("origin", "sibling", "same_cores"):
        if (relative := getattr(found, key)) is not None and relative not in chip_names():
            raise InputError(f"{found.name}: {key}: {unknown('built-in chip', relative, chip_names())}")
    return found


def lineage(chip: Chip) -> list[Chip]:
    """A chip, and then the built-in ones whose fitted constants stand in for its own, the nearest first."""
    chips, name = [chip], chip.sibling
    if chip.origin not in (None, chip.name) and name in (None, _built_in(str(chip.origin)).sibling):
        name = chip.origin  # it has a new name, and no sibling of the user's choosing
    while name in chip_names() and all((name, name) != (other.name, other.origin) for other in chips):
        chips.append(_built_in(str(name)))
        name = chips[-1].sibling
    return chips


def chip_data(chip: Chip) -> dict[str, Any]:
    """A chip as the keys and values of its file."""
    return chip.model_dump(mode="json", by_alias=True, exclude_none=True)


def saved_chip(data: Mapping[str, Any], where: str) -> Chip:
    """The chip that `chip_data` gave these keys and values for, in this version or an earlier one."""
    chip = Chip.parse(data, where)
    return chip if "features" in data else with_features(chip)


def figures(chip: Chip) -> dict[str, Any]:
    """Every figure of a chip as written in a file, by dotted path."""
    return dict(_leaves({key: value for key, value in chip_data(chip).items() if key not in _LABELS}))


def save_chip(chip: Chip, path: FilePath) -> None:
    """Write a chip as TOML, YAML or JSON, by the suffix of `path`."""
    data, suffix = chip_data(chip), Path(path).suffix.lower()
    if suffix == ".json":
        text = json.dumps(data, indent=2) + "\n"
    elif suffix in (".yaml", ".yml"):
        import yaml

        text = yaml.safe_dump(data, sort_keys=False, default_flow_style=None)
    elif suffix == ".toml":
        import tomli_w

        text = tomli_w.dumps(data)
    else:
        raise InputError(f"Cannot tell a format from the name {path}. End it in {', '.join(_SUFFIXES)}.")
    write_text(path, text)


def chip_schema() -> dict[str, Any]:
    """The JSON Schema of a chip file, for editors. A file with a `base` may leave any field out."""
    schema = Chip.model_json_schema()
    schema["properties"]["base"] = {"type": "string", "description": "The chip that this file changes"}
    for part in schema["$defs"].values():
        part.pop("required", None)
    schema["anyOf"] = [{"required": ["base"]}, {"required": schema.pop("required")}]
    return schema


@cache
def _names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def _find(name: str, folder: Path, depth: int) -> Chip:
    plain = re.sub(r"[\s_]+", "-", name.strip().lower())
    plain = re.sub(r"^(nvidia|amd|tenstorrent|huawei)-|-sxm\d?$", "", plain)
    if (plain := _SPELLINGS.get(plain, plain)) in chip_names():
        return _built_in(plain)
    if not (plain.endswith(_SUFFIXES) or "/" in name):
        raise InputError(
            f"{unknown('chip', name, chip_names())} For another chip, give a file of its figures; "
            "`perfsim hw h100 --out mine.toml` writes one to start from."
        )
    path = folder / Path(name).expanduser()
    return _from_table({"name": path.stem} | read_table(path), str(path), path.parent, depth)


@cache
def _built_in(name: str) -> Chip:
    data = read_table(_FOLDER / f"{name}.toml")
    if "base" in data:
        data = _merged(chip_data(base := _built_in(data.pop("base"))), data) | {
            "sources": [*chip_data(base)["sources"], *data["sources"]]
        }
    return Chip.parse(data | {"origin": name}, name)


def _from_table(table: Mapping[str, Any], path: str, folder: Path, depth: int) -> Chip:
    data = _nested(table)
    data.pop("$schema", None)
    check_version(data, 1, path)
    if "base" not in data:
        return _whole(data, path)
    base = data.pop("base")
    if not isinstance(base, str):
        raise InputError(f"{path}: base is {shown(base)}, but should be a chip's name or file.")
    if depth >= _MAX_BASES:
        raise InputError(f"{path}: bases go more than {_MAX_BASES} deep, or in a circle. Start from a built-in chip.")
    try:
        parent = _find(base, folder, depth + 1)
    except InputError as error:
        raise (error if depth else InputError(f"{path}: base: {error}")) from None
    return _derived(parent, data, path)


def _listed(path: str, value: object) -> object:
    """A list, where a change is text such as "[32, 32, 32]"."""
    if not (isinstance(value, str) and value.startswith("[")):
        return value
    import yaml

    try:
        return yaml.safe_load(value)
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{path} is {shown(value)}, which is not a whole list. Write one like [32, 32].") from None


def _overridden(chip: Chip, changes: dict[str, Any]) -> Chip:
    """A chip with changes for one run. A name that it lacks is taken for a slip, unless it is given a use."""
    data, where = chip_data(chip), f"Changing {chip.name}"
    changes = _respelt(data, changes)
    reached = [
        value for path, value in _leaves(changes) if path.endswith(".reaches") and isinstance(value, list | tuple)
    ]
    for table, (what, needs) in _PARTS.items():
        for name, part in changes[table].items() if isinstance(changes.get(table), dict) else ():
            if name not in chain(data[table], *reached) and not (isinstance(part, dict) and part.keys() >= set(needs)):
                has = f"It has {', '.join(data[table])}" if data[table] else "It has none"
                raise InputError(
                    f"{where}: there is no {what} {shown(name)}. {has}. To add one, set its {', '.join(needs)}."
                )
    return _derived(chip, changes, where, OVERRIDE)


def _derived(base: Chip, changes: dict[str, Any], where: str, cite: str = "set by the user") -> Chip:
    """`base` with changes. What the user sets is pinned, so that no fitted constant overrides it."""
    before = chip_data(base)
    changes = _respelt(before, changes)
    changed = [path for path, _ in _leaves(changes) if path.split(".")[0] not in _LABELS]
    data = _merged(before, changes)
    if "sibling" not in changes and data["name"] != base.name and base.name in chip_names():
        data["sibling"] = base.origin
    if "sources" not in changes:
        data["sources"] = [
            *data["sources"],
            {"basis": "assumed", "cite": cite, "figures": changed},
        ]
    chip = Chip.parse(data, where)
    chip = chip if "features" in changes else with_features(chip, base)
    return chip.model_copy(update={"pinned": tuple(dict.fromkeys((*chip.pinned, *changed)))})


def _whole(data: dict[str, Any], where: str) -> Chip:
    """The chip of a file with no base. What it changes in the built-in chip that it was written from is pinned."""
    chip = saved_chip(data, where)
    # A file of version 0.1 names no origin, lacks some other keys, and may have figures that have been corrected.
    described = (name for name in chip_names() if chip.description and _built_in(name).description == chip.description)
    clues = chain([chip.origin], described, [chip.name, chip.sibling])
    if (origin := next((name for name in clues if name in chip_names()), None)) is None:
        return chip
    ours, theirs = figures(chip), figures(_built_in(origin))
    if chip.origin is None and chip.sources:
        stale = {path: theirs[path] for path, old in _CORRECTED.get(origin, {}).items() if ours.get(path) == old}
        chip = saved_chip(_merged(data, _nested(stale)), where)
    chip = chip.model_copy(update={"caches": _present_caches(chip, _built_in(origin))})
    unwritten = {"architecture", "cluster", "origin", "same_cores", "triton"} - chip.model_fields_set
    chip = chip.model_copy(update={key: getattr(_built_in(origin), key) for key in unwritten})
    changed = [path for path, value in figures(chip).items() if theirs.get(path) != value]
    return chip.model_copy(update={"pinned": tuple(dict.fromkeys((*chip.pinned, *changed)))})


def _present_caches(chip: Chip, origin: Chip) -> dict[str, Cache]:
    """Where an older file has `usable` and `fade` as they were shipped, what has taken their place."""
    caches = dict(chip.caches)
    for name in caches.keys() & origin.caches.keys():
        partitions = origin.caches[name].partitions
        if caches[name].usable == (0.5 if partitions > 1 else 0.75) and caches[name].fade in (None, 2):
            caches[name] = caches[name].model_copy(update={"usable": None, "fade": None, "partitions": partitions})
    return caches


def _respelt(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Changes with their keys in the letter case of `base`."""
    spelt = {key.lower(): key for key in base}
    found = {spelt.get(key.lower(), key): value for key, value in changes.items()}
    inner = [key for key, value in found.items() if isinstance(value, dict) and isinstance(base.get(key), dict)]
    return found | {key: _respelt(base[key], found[key]) for key in inner}


def _merged(base: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        if value is None or str(value).lower() == "none":
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merged(merged[key], value)
        else:
            merged[key] = value
    merged.update({"name": base["name"]} if "name" in base and "name" not in merged else {})
    return merged


def _nested(flat: Mapping[str, object]) -> dict[str, Any]:
    """Tables from dotted keys."""
    nested: dict[str, Any] = {}
    for path, value in flat.items():
        *parents, key = (part.strip() for part in str(path).split(".", 8))
        table = nested
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise InputError(f"'{path}' goes inside '{parent}', which is set to a value. Keep one of them.")
        inner = _nested(value) if isinstance(value, Mapping) else value
        both = isinstance(inner, dict) and isinstance(table.get(key), dict)
        table[key] = table[key] | inner if both else inner
    return nested


def _leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
