"""What a user asks about: a workload, and the settings that may come with it."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from hwspecs.support.errors import InputError, Refusal
from hwspecs.support.records import Model as Record
from kernels_ref.interface import Kernel
from kernels_ref.problems.workload import AnyCase, Whole, Workload, WorkloadLike, given_fields, merge_fields
from perfsim._request.forms import SELECTION, Fields, Form, form_of, takes_models
from perfsim._request.models.catalog import load_model
from perfsim._request.models.layers import Layer, Model
from perfsim._request.models.weights import Weights, weights_of

# The fields that a model may set and that "off" takes away again.
OPTIONAL = ("window", "softcap", "top_k", "attention_chunk")

# The settings that size a model's weights. They change no time.
WEIGHTS = ("params", "weight_dtype")


class Settings(Record):
    """How a call is measured, and which model's layer it is."""

    cache: Annotated[Literal["cold", "warm"], AnyCase] = "cold"
    timing: Annotated[Literal["kernel", "graph", "host"], AnyCase] = "kernel"
    model: Any = None
    tp: Annotated[Whole, Field(ge=1)] = 1
    layer: Whole | None = None
    mla_form: Annotated[Literal["absorbed", "expanded"], AnyCase] = "absorbed"
    params: str | float | None = None
    weight_dtype: str | None = None


@dataclass(frozen=True)
class Case:
    """`own` are the workload fields that the user gave; they win over the model's, in every layer."""

    kernel: Kernel
    settings: Settings
    own: dict[str, Any]
    model: Model | None

    @property
    def form(self) -> Form:
        return form_of(self.kernel, self.settings.mla_form)

    @property
    def weights(self) -> Weights | None:
        return weights_of(self.settings.model, self.settings.params, self.settings.weight_dtype)

    @property
    def layers(self) -> dict[int, Layer]:
        """The model's layers that are this kernel's work, by number."""
        return {n: layer for n, layer in (self.model.attending if self.model else {}).items() if self.form.takes(layer)}

    @property
    def layer(self) -> tuple[int, Layer]:
        """The one that is run."""
        assert self.model is not None
        number, layer = self.model.pick(self.settings.layer)
        if self.form.takes(layer):
            return number, layer
        needs = f"{self.kernel.name} needs {self.form.needs}"
        if not self.layers:
            raise Refusal(f"{needs}, and {self.model.name} has none. Use flash for it.")
        first = next(iter(self.layers.items()))
        if self.settings.layer is not None:
            raise Refusal(f"{needs}, and layer {number} of {self.model.name} has none. Use --layer {first[0]}.")
        return first

    def changed(self, **settings: Any) -> "Case":
        return replace(self, settings=self.settings.model_copy(update=settings))

    def fields(self) -> Fields:
        """The workload of the layer that is run, on one device."""
        if self.model is None and self.settings.mla_form != "absorbed":
            raise InputError(
                f"mla_form {self.settings.mla_form} is given with no model. Name one, or leave mla_form out."
            )
        fields, devices = self._undivided(None), self.settings.tp
        if devices == 1 or (self.model and self.form is SELECTION):  # each device makes the whole selection
            return fields
        whole = self.parsed(fields)
        whole.check()
        if not _divides(devices, whole):
            raise InputError(
                f"tp {devices} does not divide {whole.heads_q} query heads on {whole.heads_kv} KV heads. "
                f"Use {', '.join(map(str, self.device_counts()))}."
            )
        heads_kv = {"heads_kv": max(1, whole.heads_kv // devices)} if "heads_kv" in fields else {}
        return fields | {"heads_q": whole.heads_q // devices} | heads_kv

    def device_counts(self) -> list[int]:
        """The values of tp that divide the heads of every layer."""
        if self.form is SELECTION:
            return [self.settings.tp]
        shapes = [self.parsed(self._undivided(layer)) for layer in set(self.layers.values()) or [None]]
        return [count for count in range(1, shapes[0].heads_q + 1) if all(_divides(count, own) for own in shapes)]

    def stored(self, layer: Layer) -> Layer:
        """A layer as the user's fields leave its caches, on all devices together."""
        if self.form.takes(layer):
            return self.form.stored(self.adjusted(layer), self.parsed(self._undivided(layer)))
        return layer

    def adjusted(self, layer: Layer) -> Layer:
        """A layer with the user's window, chunk and top_k in place of its own. A window takes the place of chunks."""
        if "window" in self.own:
            layer = replace(layer, window=self.parsed(self.own).window, chunked=False)
        if layer.chunked and "attention_chunk" in self.own:
            chunk = self.parsed(self.own).attention_chunk
            layer = replace(layer, window=chunk, chunked=bool(chunk))
        if layer.selects and "top_k" in self.own:
            top_k = self.parsed(self.own).top_k
            layer = replace(layer, pool=layer.pool._replace(top_k=top_k)) if layer.pool else replace(layer, top_k=top_k)
        return replace(layer, sinks=self.parsed(self.own).sinks) if "sinks" in self.own else layer

    def carried(self, layer: Layer) -> list[str]:
        """The features of a layer that the kernel's call has. One that the user asks for stays, to be refused."""
        lacks = self.kernel.lacks(self.parsed(merge_fields(self.form.fields(layer), self.own)).latent)
        taken = [name for name in self.form.features if name not in lacks]
        return [name for name in self.adjusted(layer).features if name in (*taken, *self.own)]

    def _undivided(self, layer: Layer | None) -> Fields:
        if self.model is None:
            return self.own
        layer = layer or self.layer[1]
        carried, layer = self.carried(layer), self.adjusted(layer)
        fields = self.form.fields(layer)
        if "head_dim" in self.own and fields.get("head_dim_v") == fields["head_dim"]:
            del fields["head_dim_v"]  # it follows the user's head_dim, as it does with no model
        # Where the model has such layers, these flags are for those alone.
        theirs = {name for own in set(self.layers.values()) for name in own.features} - {"sinks"}
        fields = merge_fields(fields, {name: value for name, value in self.own.items() if name not in theirs})
        if "attention_chunk" in carried:
            fields |= {"attention_chunk": layer.window, "window": None}
        fields |= {
            name: getattr(layer, name) for name in ("top_k", "sinks") if name in carried and getattr(layer, name)
        }
        if layer.pool and layer.window and "window" in self.form.fields(layer):
            rows = max(self.parsed(fields).keys_each) // layer.pool.ratio
            keys = layer.window + min(rows, layer.pool.top_k or rows)
            fields |= {"top_k": keys, "window": None} if "top_k" in carried else {"window": keys}
        return fields

    def parsed(self, fields: Fields) -> Workload:
        problem = self.kernel.problem
        return problem.workload_type.parse(
            merge_fields(problem.defaults, self.kernel.defaults, given_fields(fields)), "workload"
        )


def read_case(kernel: Kernel, workload: WorkloadLike, **settings: Any) -> Case:
    """Settings may be keys of the workload, or come beside it."""
    fields = given_fields(workload)
    fields |= {name: None for name in OPTIONAL if str(fields.get(name)).strip().lower() == "off"}
    given = {name: fields.pop(name) for name in Settings.model_fields if name in fields}
    parsed = Settings.parse(given | {name: value for name, value in settings.items() if value is not None})
    for name in ("layer", *WEIGHTS):
        if (value := getattr(parsed, name)) is not None and parsed.model is None:
            raise InputError(f"{name} {value} is given with no model. Name one, or leave the {name} out.")
    if parsed.model is not None and not takes_models(kernel):
        raise Refusal(f"A model gives the shapes of attention, and {kernel.name} is not that. Use --field for its own.")
    return Case(kernel, parsed, fields, None if parsed.model is None else load_model(parsed.model))


def _divides(devices: int, whole: Workload) -> bool:
    """Under tensor parallelism, a KV head that cannot be divided is repeated."""
    return whole.heads_q % devices == 0 and (whole.heads_kv % devices == 0 or devices % whole.heads_kv == 0)
