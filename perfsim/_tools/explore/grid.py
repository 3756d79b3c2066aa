"""A grid over kernels, chips, and any of their workload, config and chip fields."""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hwspecs.interface import Chip, ChipLike, chip_data, figures, load_chip
from hwspecs.support.errors import InputError, shown, suggestion
from hwspecs.support.files import digest_of_files
from hwspecs.support.ledger import files_read
from kernels_ref.interface import (
    Config,
    ConfigLike,
    Kernel,
    KernelLike,
    Plan,
    fingerprint,
    imports_of,
    load_kernel,
    portable,
)
from kernels_ref.ir.formats import format_name
from kernels_ref.problems.workload import (
    RELATIVE_LENGTHS,
    WorkloadLike,
    field_name,
    given_fields,
    merge_fields,
    parse_lengths,
)
from perfsim._pipeline import simulate
from perfsim._profiles.profile import Profile
from perfsim._request.case import Settings, read_case
from perfsim._request.models.catalog import load_model
from perfsim._results.result import Result

MAX_POINTS = 100_000

Kind = Literal["kernel", "hardware", "workload", "config", "chip"]
Vary = Mapping[str, Any]


@dataclass(frozen=True)
class Point:
    """One call. `labels` are its values on the grid's axes, and `identity` is a digest of all its inputs."""

    labels: dict[str, Any]
    kernel: Callable[[], Kernel]
    base: Chip
    changes: dict[str, Any]
    workload: dict[str, Any]
    config: dict[str, Any]
    identity: str

    @property
    def chip(self) -> Chip:
        """Built when it is needed, as a grid may have 100,000 of them."""
        return load_chip(self.base, self.changes)

    @property
    def fault(self) -> str:
        """Why its chip cannot be built, if it cannot."""
        try:
            _ = self.chip
        except InputError as error:
            return str(error)
        return ""

    def plan(self) -> Plan:
        """Without recording its bodies, which costs far more."""
        kernel = self.kernel()
        problem = kernel.pose(read_case(kernel, self.workload).fields())
        return kernel.run_plan(problem, kernel.configure(self.config), self.chip)

    def simulate(self, profile: Profile | str | None, **options: Any) -> Result:
        return simulate(self.kernel(), self.chip, self.workload, self.config, profile=profile, **options)


class Grid:
    """Fixed fields, and axes that vary some. Several kernels or chips are axes too."""

    def __init__(
        self,
        kernel: KernelLike | Sequence[KernelLike],
        hardware: ChipLike | Sequence[ChipLike] | None,
        workload: WorkloadLike,
        config: ConfigLike,
        vary: Vary | None,
        changes: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(vary or {}, Mapping):
            raise InputError(f"vary is {shown(vary)}, but should map keys to values, as in {{'batch': [1, 2]}}.")
        varied = {str(key).strip(): listed(key, values) for key, values in (vary or {}).items()}
        varied = {{"hw": "hardware", "chip": "hardware"}.get(key.lower(), key): own for key, own in varied.items()}
        self.kernels = _named([load_kernel(own) for own in varied.pop("kernel", None) or listed("kernel", kernel)])
        chips = varied.pop("hardware", None) or ([] if hardware is None else listed("hardware", hardware))
        self.chips = _named([load_chip(own, changes) for own in chips])
        self._homes = {} if chips else {name: load_chip(k.home, changes) for name, k in self.kernels.items()}
        self.workload = given_fields(workload)
        self.workload_fields = [key for own in self.kernels.values() for key in own.problem.workload_type.model_fields]
        self.config = config.model_dump(exclude_unset=True) if isinstance(config, Config) else dict(config or {})
        self.config = {self._config_key(key): value for key, value in self.config.items()}
        self.kinds: dict[str, Kind] = {"kernel": "kernel", "hardware": "hardware"}
        self.axes: dict[str, list[Any]] = {"kernel": list(self.kernels)} | (
            {"hardware": list(self.chips)} if chips else {}
        )
        for given, values in varied.items():
            key = self.key(given)
            if key in self.axes:
                raise InputError(f"'{key}' is varied twice. Give all its values at once.")
            for own in self.kernels.values() if self.kinds[key] == "config" else ():
                values = list(own.paired(key, values))
            self.axes[key] = list(dict.fromkeys(self.value(key, value) for value in values))
        if (count := math.prod(map(len, self.axes.values()))) > MAX_POINTS:
            raise InputError(
                f"This grid has {count:,} points or more; the limit is {MAX_POINTS:,}. Split it, or vary less."
            )
        self._chip_digests: dict[int, str] = {}
        self._requests: dict[str, tuple[dict[str, Any], dict[str, Any], str]] = {}
        self._models: dict[str, tuple[set[Path], str]] = {}
        self._loaders = {name: (portable(own), fingerprint(own)) for name, own in self.kernels.items()}

    @property
    def all_chips(self) -> list[Chip]:
        return list((self.chips or self._homes).values())

    @property
    def loose_files(self) -> set[Path]:
        """The inputs that do not travel with a point, but are read again wherever it runs."""
        return set().union(*map(imports_of, self.kernels.values()), *(files for files, _ in self._models.values()))

    def refuse_set_and_varied(self) -> None:
        for key in self.config.keys() & self.axes.keys():
            raise InputError(f"'{key}' is both set and varied. Keep one.")

    def key(self, given: str) -> str:
        """The one spelling of a key that may vary. "hw." before it says that it is the chip's."""
        name = {"hw": "hardware", "chip": "hardware"}.get(field_name(given), field_name(given))
        path = given.strip().removeprefix("hw.").removeprefix("chip.")
        config_keys = {key for own in self.kernels.values() for key in own.config.model_fields}
        workload_keys = (*self.workload_fields, *RELATIVE_LENGTHS, *Settings.model_fields)
        if name in self.kinds:
            return name
        if name in workload_keys:
            self.kinds[name] = "workload"
        elif keys := [key for own in self.kernels.values() if (key := own.key(given)) in own.config.model_fields]:
            self.kinds[name := keys[0]] = "config"
        elif path.partition(".")[0].lower() in Chip.model_fields:
            self.kinds[name := f"hw.{path}" if path in config_keys else path] = "chip"
        else:
            known = [*workload_keys, *sorted(config_keys), *figures(self.all_chips[0])]
            raise InputError(f"{shown(given)} is no workload, config or chip field. {suggestion(given, known)}")
        return name

    def value(self, key: str, given: Any) -> Any:
        """A value in its one spelling, so that "8k" and 8192 are one point."""
        if self.kinds[key] == "kernel":
            return self._label(self.kernels, given, load_kernel)
        if self.kinds[key] == "hardware":
            return self._label(self.chips, given, load_chip)
        value = plain_value(key, given)
        return value.lower() if isinstance(value, str) and key != "model" and self.kinds[key] != "chip" else value

    def changes(
        self, given: Mapping[str, Any], read: Callable[[str, Any], Any] = lambda _, value: value
    ) -> dict[str, Any]:
        """A baseline's keys and values in their one spelling. Its kernel comes first, as that may bring other keys."""
        found = {}
        for name in sorted(given, key=lambda name: field_name(name) != "kernel"):
            key = self.key(name)
            found[key] = self.value(key, read(key, given[name]))
        return found

    def labels(self) -> list[dict[str, Any]]:
        """Each point's values, the last axis changing fastest."""
        return [dict(zip(self.axes, values, strict=True)) for values in itertools.product(*self.axes.values())]

    def point(self, labels: dict[str, Any]) -> Point:
        own: dict[Kind, dict[str, Any]] = {"workload": {}, "config": {}, "chip": {}, "kernel": {}, "hardware": {}}
        for key, value in labels.items():
            own[self.kinds[key]][key] = None if value == "none" and self.kinds[key] == "workload" else value
        base = self.chips[labels["hardware"]] if "hardware" in labels else self._homes[labels["kernel"]]
        if id(base) not in self._chip_digests:
            self._chip_digests[id(base)] = _digest(json.dumps(chip_data(base), sort_keys=True))
        changes = {key.removeprefix("hw."): value for key, value in own["chip"].items()}
        if (key := repr((own["workload"], own["config"]))) not in self._requests:
            self._requests[key] = self._request(own["workload"], own["config"])
        (workload, config, request), (loader, code) = self._requests[key], self._loaders[labels["kernel"]]
        identity = _digest([labels["kernel"], code, self._chip_digests[id(base)], sorted(changes.items()), request])
        return Point(labels, loader, base, changes, workload, config, identity)

    def _request(self, fields: dict[str, Any], keys: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], str]:
        """A point's whole workload and config, and a digest of them and of its model's file."""
        workload = {k: v for k, v in merge_fields(self.workload, fields).items() if v is not None}
        config = {key: value for key, value in (self.config | keys).items() if value not in (None, "auto")}
        spelt = {key: _same(value) for key, value in (workload | {f"config.{k}": v for k, v in config.items()}).items()}
        if (model := str(workload.get("model", ""))) not in self._models:
            with files_read() as files, suppress(InputError):  # a point whose model cannot be read says so itself
                if model:
                    load_model(model)
            self._models[model] = files, digest_of_files(files)
        return workload, config, _digest([sorted(spelt.items()), self._models[model][1]])

    def _config_key(self, given: str) -> str:
        for kernel in self.kernels.values():
            if (key := kernel.key(given)) in kernel.config.model_fields:
                return str(key)
        next(iter(self.kernels.values())).settings({given: None})
        raise AssertionError("the line above refuses the key")

    def _label(self, table: dict[str, Any], given: Any, load: Callable[[Any], Any]) -> str:
        if given in table.values():
            return next(str(name) for name, own in table.items() if own == given)
        if given not in table:
            found = load(given)
            table.setdefault(given := found.name, found)
            if isinstance(found, Kernel):
                self._loaders[given] = portable(found), fingerprint(found)
                self._homes.setdefault(given, load_chip(found.home))
        return str(given)


def plain_value(key: str, given: Any) -> Any:
    """The number, flag or type that a text stands for."""
    if hasattr(given, "tolist"):
        given = given.tolist()
    if not isinstance(given, str):
        return tuple(given) if isinstance(given, list) else given
    text = given.strip()
    if key.endswith("dtype"):
        with suppress(InputError):
            return format_name(text)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for parse in (parse_lengths, float) if key != "model" else ():
        with suppress(ValueError):
            if (number := parse(text)) == number and number not in (math.inf, -math.inf):
                return number
    return text


def listed(key: object, given: Any) -> list[Any]:
    if isinstance(given, str):
        values: list[Any] = [part.strip() for part in given.split(",") if part.strip()]
    elif isinstance(given, Iterable) and not isinstance(given, Chip | Mapping):
        values = list(itertools.islice(given, MAX_POINTS + 1))
    else:
        values = [given]
    if not values or (key != "hardware" and any(isinstance(value, dict | set) for value in values)):
        raise InputError(f"{shown(key)} is given {shown(given)}, but needs one or more plain values, as in 1,2,4.")
    return values


def _named(things: Sequence[Any]) -> dict[str, Any]:
    """Kernels or chips by name. Different ones of one name are numbered."""
    table: dict[str, Any] = {}
    for thing in things:
        if thing not in table.values():
            table[f"{thing.name} ({len(table) + 1})" if thing.name in table else thing.name] = thing
    return table


def _same(value: Any) -> str:
    with suppress(ValueError):
        return str(parse_lengths(value))
    return str(value).lower()


def _digest(content: Any) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
