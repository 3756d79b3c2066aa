"""What a user asks about: a workload, and the settings that may come with it."""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from hwspecs.support.errors import InputError
from hwspecs.support.records import Model as Record
from kernels_ref.interface import Kernel
from kernels_ref.problems.workload import AnyCase, Whole, WorkloadLike, given_fields, merge_fields
from perfsim._request.models.catalog import load_model
from perfsim._request.models.layers import Layer, Model, share_heads


class Settings(Record):
    """How a call is measured, and which model's layer it is."""

    cache: Annotated[Literal["cold", "warm"], AnyCase] = "cold"
    timing: Annotated[Literal["kernel", "graph", "host"], AnyCase] = "kernel"
    model: Any = None
    tp: Annotated[Whole, Field(ge=1)] = 1
    layer: Whole | None = None


@dataclass(frozen=True)
class Case:
    """`own` are the workload fields that the user gave; they win over the model's."""

    kernel: Kernel
    settings: Settings
    own: dict[str, Any]
    model: Model | None

    @property
    def layer(self) -> tuple[int, Layer]:
        assert self.model is not None
        return self.model.pick(self.settings.layer)

    def fields(self, layer: Layer | None = None) -> dict[str, Any]:
        """The workload of one layer, on one device."""
        fields = self.own
        if self.model is not None:
            fields = self.model.fields(layer or self.layer[1], self.kernel)
            if "head_dim" in self.own and fields.get("head_dim_v") == fields["head_dim"]:
                del fields["head_dim_v"]  # it follows the user's head_dim, as it does with no model
            fields = merge_fields(fields, self.own)
        if self.settings.tp > 1:
            whole = self.kernel.pose(fields).workload
            heads_q, heads_kv = share_heads(whole.heads_q, whole.heads_kv, self.settings.tp)
            fields = fields | {"heads_q": heads_q} | ({"heads_kv": heads_kv} if "heads_kv" in fields else {})
        return fields

    def layers(self) -> Counter[Layer]:
        """The model's different attention layers, and how many there are of each."""
        return Counter(layer for layer in (self.model.layers if self.model else ()) if isinstance(layer, Layer))


def read_case(kernel: Kernel, workload: WorkloadLike, **settings: Any) -> Case:
    """Settings may be keys of the workload, or come beside it."""
    fields = given_fields(workload)
    given = {name: fields.pop(name) for name in Settings.model_fields if name in fields}
    parsed = Settings.parse(given | {name: value for name, value in settings.items() if value is not None})
    if parsed.layer is not None and parsed.model is None:
        raise InputError(f"layer {parsed.layer} is given with no model. Name one, or leave the layer out.")
    return Case(kernel, parsed, fields, None if parsed.model is None else load_model(parsed.model))
