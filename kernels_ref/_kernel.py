"""A kernel: a problem, a config and a plan."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from hwspecs.interface import Chip
from hwspecs.support.errors import InputError, Refusal, shown, suggestion
from hwspecs.support.records import Model
from kernels_ref._frontends.tiles.skeleton import source_of
from kernels_ref._frontends.tiles.work import Plan
from kernels_ref._marks import Generation, Mark
from kernels_ref._vendor import Choice, needs_rebuild
from kernels_ref.ir.errors import KernelError, blamed
from kernels_ref.ir.formats import Array
from kernels_ref.problems.attention import Attention
from kernels_ref.problems.problem import Problem, refuse_fields
from kernels_ref.problems.workload import FEATURES, Whole, WorkloadLike, field_name, given_fields, merge_fields

MOST_STAGES = 8

# The types of the keys that mean the same in every kernel.
TileSize = Annotated[Whole, Field(ge=1, le=65_536)]
Count = Annotated[Whole, Field(ge=1, le=16_384)]
Stages = Annotated[Whole, Field(ge=1, le=MOST_STAGES)]
Reduce = Literal["tree", "serial", "flat"]
Switch = Annotated[bool, BeforeValidator(lambda value: value.strip() if isinstance(value, str) else value)]

_SPELLINGS = {
    "q_chunk_size": "tile_q",
    "k_chunk_size": "tile_kv",
    "block_m": "tile_q",
    "block_n": "tile_kv",
    "num_splits": "splits",
    "num_stages": "stages",
    "num_warps": "warps",
    "math_fidelity": "fidelity",
}


class Config(Model):
    """The base of a kernel's config. A key that defaults to None is chosen by the plan."""


@dataclass(frozen=True)
class VendorKey:
    """Annotates a key that is there only because the vendor has it. Its value may decide that of the key `sets`.

    A vendor's key that takes the same values as one of ours needs just an entry in `Kernel.vendor_names`.
    """

    sets: str = ""
    convert: Callable[[Any], Any] = lambda value: value


class VendorConfig(Config):
    """A config with some `VendorKey`s. They default to None, and a result shows only those that were given."""

    @classmethod
    def vendor_keys(cls) -> dict[str, VendorKey]:
        fields = cls.model_fields.items()
        return {name: part for name, own in fields for part in own.metadata if isinstance(part, VendorKey)}

    @model_validator(mode="after")
    def _translated(self) -> Self:
        for name, key in self.vendor_keys().items():
            if key.sets and (given := getattr(self, name)) is not None:
                meant, ours = key.convert(given), getattr(self, key.sets)
                if key.sets in self.model_fields_set and ours not in (None, meant):
                    clash = f"{name}={given} means {key.sets}={meant}, but {key.sets} is {ours}"
                    raise InputError(f"{clash.lower()}. Keep one.")
                self.__dict__[key.sets] = meant
        return self

    @model_serializer(mode="wrap")
    def _as_given(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        optional = self.vendor_keys()
        return {name: value for name, value in dump(self).items() if value is not None or name not in optional}


ConfigLike = Config | Mapping[str, Any] | None
Choices = Mapping[str, Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Kernel:
    """`plan(problem, config, chip)` returns the launches that solve a problem, or raises `Refusal`."""

    name: str
    plan: Callable[[Any, Any, Chip], Plan]
    config: type[Config] = Config
    home: str = "h100"
    """The chip that is used when none is given."""
    summary: str = ""
    problem: type[Problem] = Attention
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Workload fields whose default differs for this kernel."""
    space: Choices | Callable[[Any, Chip], Choices] = field(default_factory=dict)
    """The values that the tuner tries for each key, or a function of the problem and chip that gives them."""
    optional_space: Choices = field(default_factory=dict)
    """The same for keys that are tuned only on request: they change the numbers, or no vendor ships them."""
    vendor_names: Mapping[str, str] = field(default_factory=dict)
    cpu_config: Callable[[Any], Mapping[str, Any]] | None = None
    """For a portable kernel: a problem's config when only its output is wanted, and no chip or config is given."""
    backends: Mapping[str, Callable[[Any, dict[str, Array]], Array]] = field(default_factory=dict)
    """Other ways than NumPy to compute the output from a problem and its arrays."""
    marks: Mapping[str, Mark] = field(default_factory=dict)
    """The marks that its own bodies leave."""
    generations: Mapping[str, Generation] = field(default_factory=dict)
    """For each name under which a profile keeps its constants: which are fitted, and whose stand in for them."""
    former_defaults: Callable[[Any, Any, Chip], Mapping[str, Any]] | None = None
    """From a problem, a config and a chip: the keys left out whose default has been corrected, with their old values.

    A stored timing was written down under the old default, and keeps it.
    """
    runs_on: Collection[str] | None = None
    """The architectures that the real kernel is written for; on any other chip, a result is a what-if. None is all."""
    assumed: bool = False
    """Its design is partly a guess, so its results are never `calibrated`, whatever timings are fitted to it."""
    takes: Collection[str] = ()
    """Those of "top_k", "sinks" and "attention_chunk" that its plan carries out. It refuses the others."""
    takes_if_latent: Collection[str] | None = None
    """The same with a latent cache, if they differ."""
    compiled: Collection[str] = ()
    """The config keys that the real kernel has no argument for. A note says that changing one needs a rebuild."""
    emit: Callable[[Choice], str] | None = None
    """Writes a config as Python for the real kernel's caller."""
    partners: Sequence[str] = ()
    """The kernels that a server runs beside it, for the decodes or the prefills that it does not take."""

    def pose(self, workload: WorkloadLike) -> Problem:
        """The problem that a workload sets this kernel."""
        fields = merge_fields(self.problem.defaults, self.defaults, given_fields(workload))
        parsed = self.problem.workload_type.parse(fields, "workload")
        cache = "" if self.takes_if_latent is None else f", {'with' if parsed.latent else 'without'} a latent cache,"
        refuse_fields(parsed.as_built_in(), self.lacks(parsed.latent), self.name + cache)
        return self.problem(parsed)

    def lacks(self, latent: bool) -> list[str]:
        """The features of attention that it does not take."""
        taken = self.takes_if_latent if latent and self.takes_if_latent is not None else self.takes
        return [name for name in FEATURES if name not in taken]

    def key(self, given: object) -> str:
        """A config key in its one spelling, which need not be one that this kernel has."""
        name = field_name(given)
        if (plain := str(given).strip()) in self.config.model_fields:
            return plain
        vendors = {field_name(theirs): ours for ours, theirs in self.vendor_names.items()}
        return name if name in self.config.model_fields else vendors.get(name) or _SPELLINGS.get(name, name)

    def settings(self, config: ConfigLike) -> dict[str, Any]:
        """The keys that a config sets, in their one spelling. "auto" leaves a key to the plan."""
        if isinstance(config, Config):
            return config.model_dump(exclude_unset=True)
        if config is not None and not isinstance(config, Mapping):
            raise InputError(f"The config is {shown(config)}, but should be a dict of keys and values.")
        settings: dict[str, Any] = {}
        for given, value in (config or {}).items():
            key, keys = self.key(given), self.config.model_fields
            if key not in keys:
                raise InputError(f"{self.name} has no config key {shown(given)}. {self._hint(key, value)}")
            if key in settings:
                spellings = " and ".join(shown(other) for other in config or {} if self.key(other) == key)
                raise InputError(f"{spellings} are the same key. Keep one.")
            settings[key] = value.strip().lower() if isinstance(value, str) else value
        left = [key for key, value in settings.items() if value is None or (isinstance(value, str) and value == "auto")]
        return {key: value for key, value in settings.items() if key not in left}

    def _hint(self, key: str, value: object) -> str:
        if key in self.problem.workload_type.model_fields:
            return "It is a workload field."
        if isinstance(value, Mapping):
            return "Give the keys inside it one by one."
        return suggestion(key, [*self.config.model_fields, *self.vendor_names.values()])

    def configure(self, config: ConfigLike) -> Config:
        return self.config.parse(self.settings(config), f"{self.name} config")

    def paired(self, key: str, parts: Sequence[Any]) -> Sequence[Any]:
        """A list of values that was cut at its commas, mended if the key takes pairs such as "(8, 4)"."""

        def takes(value: str) -> bool:
            try:
                self.configure({key: value})
            except InputError:
                return False
            return True

        if len(parts) % 2 or not all(isinstance(part, str) for part in parts) or takes(parts[0]):
            return parts
        pairs = [f"{first},{second}" for first, second in zip(parts[::2], parts[1::2], strict=True)]
        return pairs if all(map(takes, pairs)) else parts

    def choices(self, problem: Problem, chip: Chip) -> Choices:
        return self.space(problem, chip) if callable(self.space) else self.space

    def run_plan(self, problem: Problem, config: Config, chip: Chip) -> Plan:
        try:
            plan = self.plan(problem, config, chip)
        except Exception as error:
            raise blamed(error) from error
        if not isinstance(plan, Plan):
            raise KernelError(f"{source_of(self.plan)}: the plan returned {shown(plan)}. Return Plan([Launch(...)]).")
        notes = self._rebuilds(problem, config, chip, plan)
        return replace(plan, notes=[*plan.notes, *notes]) if notes else plan

    def _rebuilds(self, problem: Problem, config: Config, chip: Chip, plan: Plan) -> list[str]:
        given = config.model_dump(exclude_unset=True, exclude_none=True) if self.compiled else {}
        if not (fixed := [key for key in self.compiled if key in given]):
            return []
        plain = self.configure({key: value for key, value in given.items() if key not in fixed})
        chosen, shipped = config.model_dump() | dict(plan.config), plain.model_dump()
        with suppress(Refusal):
            shipped |= self.run_plan(problem, plain, chip).config
        changed = [key for key in fixed if chosen[key] != shipped[key]]
        return [needs_rebuild(self.name, changed, chosen, shipped)] if changed else []
