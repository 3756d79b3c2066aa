"""The base of every validated record, and the messages that it gives for bad input."""

from collections.abc import Iterator, Mapping
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from hwspecs.support.errors import InputError, shown, suggestion


class Model(BaseModel):
    """A frozen record that refuses unknown fields."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        allow_inf_nan=False,
        populate_by_name=True,
        use_attribute_docstrings=False,
    )

    @classmethod
    def parse(cls, data: object, where: str = "") -> Self:
        """Validate `data`, raising an `InputError` that names `where` and each faulty field."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            # A misspelt field also shows as a missing one; the misspelling is the useful half.
            faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
            lines = dict.fromkeys(_explain(cls, fault) for fault in faults[:5])
            raise InputError("\n".join(f"{where}: {line}" if where else line for line in lines)) from None


def _explain(model: type[BaseModel], fault: Mapping[str, Any]) -> str:
    path = ".".join(str(part)[:60] for part in fault["loc"])
    if fault["type"] == "extra_forbidden":
        return f"unknown field '{path}'. {suggestion(fault['loc'][-1], _fields_at(model, fault['loc'][:-1]))}"
    if fault["type"] == "missing":
        return f"'{path}' is missing. Add it."
    if fault["type"] == "value_error":
        message = str(fault["ctx"]["error"])
        return f"{path}: {message}" if path else message
    wanted = fault["msg"].replace("Input should", "it should").replace("a valid tuple", "a list in square brackets")
    return f"{path or 'the content'} is {shown(fault['input'])}, but {wanted[0].lower()}{wanted[1:]}."


def _fields_at(model: type[BaseModel], path: tuple[str | int, ...]) -> list[str]:
    for part in path:
        if isinstance(part, str) and part in model.model_fields:
            model = next(_models_in(model.model_fields[part].annotation), model)
    return [field.alias or name for name, field in model.model_fields.items()]


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
