"""`perfsim hw`, `perfsim kernels` and `perfsim models`."""

from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from hwspecs import interface as catalog
from hwspecs.interface import Chip
from hwspecs.support.errors import InputError
from hwspecs.support.files import write_text
from hwspecs.support.units import BANDWIDTH, format_bytes
from kernels_ref.interface import Kernel, guarding, kernel_names, load_kernel
from perfsim._cli import options
from perfsim._cli.options import ChipSets, Json, ProfileFile
from perfsim._cli.output import remark, show, show_json
from perfsim._profiles.basis import fits_of, fitted_figures
from perfsim._profiles.constants import chip_constants, kernel_constant
from perfsim._profiles.profile import Profile, load_profile
from perfsim._request.advice import with_advice
from perfsim._request.case import read_case
from perfsim._request.models.catalog import load_model, model_names
from perfsim._request.models.layers import Layer, Model
from perfsim._request.remarks import model_notes
from perfsim._results.display import Table, describe_workload, format_value
from perfsim._results.result import to_json


def hardware(
    name: Annotated[str | None, Argument(metavar="[CHIP]", help="A name or a file; default: list them")] = None,
    out: Annotated[
        str | None, Option(metavar="FILE", help="Write the chip as a TOML, YAML or JSON file to edit")
    ] = None,
    schema: Annotated[bool, Option("--schema", help="Give the JSON Schema of chip files instead")] = False,
    chip_sets: ChipSets = None,
    profile: ProfileFile = None,
    json: Json = False,
) -> None:
    """List the chips, or describe one: each figure, its source, and the fitted constants."""
    if schema:
        text = to_json(catalog.chip_schema()) + "\n"
        return show_json(catalog.chip_schema()) if out is None else write_text(out, text)
    if name is None:
        if out is not None:
            raise InputError("--out writes one chip. Name it, as in `perfsim hw h100 --out mine.toml`.")
        return _list_chips(json)
    chip = options.chip(name, name, chip_sets)
    if out is not None:
        catalog.save_chip(chip, out)
        remark(f"Wrote {out}. Edit it, then use it with --hw {out}.")
    if json:
        show_json(catalog.chip_data(chip))
    elif out is None:
        show(f"{chip.name}: {chip.description}", *_chip_tables(chip, load_profile(profile)))
    return None


def _list_chips(json: bool) -> None:
    chips = [catalog.load_chip(name) for name in catalog.chip_names()]
    if json:
        return show_json([catalog.chip_data(chip) for chip in chips])
    rows = [
        [c.name, c.description, str(c.cores), f"{c.peak_flops() / 1e12:,.4g}", BANDWIDTH.format(c.dram.bandwidth)]
        for c in chips
    ]
    return show(Table(rows, ["chip", "", "cores", "bf16 TFLOP/s", "DRAM"], 2))


def _chip_tables(chip: Chip, profile: Profile) -> list[Table]:
    cites = list(dict.fromkeys(source.cite for source in chip.sources))
    rows, used = [], set()
    for path, value in catalog.figures(chip).items():
        if value not in ([], {}):
            source = chip.source(path)
            origin = f"{source.basis} [{cites.index(source.cite) + 1}]" if source else "default"
            used |= {source.cite} if source else set()
            rows.append([path, str(value) if isinstance(value, list) else format_value(value), origin])
    tables = [Table(rows, ["figure", "value", "basis"], 3)]
    tables += [Table([[f"[{n}]", cite] for n, cite in enumerate(cites, 1) if cite in used])] if used else []
    known = chip_constants(chip, retired=True)
    fitted = [
        ["", path, known[path].shown(v), known[path].meaning] for path, v in fitted_figures(chip, profile).items()
    ]
    owner = next((fit for _, fit in fits_of(chip, profile)), None)
    for generation, own in owner.generations.items() if owner else ():
        constants = [(key, kernel_constant(key), value) for key, value in own.constants.items()]
        fitted += [[generation, key, about.shown(value), about.meaning] for key, about, value in constants]
    return tables + ([Table(fitted, ["kernel", "fitted constant", "value in use", "meaning"], 4)] if fitted else [])


@options.with_workload(measurement=False)
def kernels(
    workload: dict[str, Any],
    name: Annotated[str | None, Argument(metavar="[KERNEL]", help="A name or FILE.py:NAME; default: list them")] = None,
    json: Json = False,
) -> None:
    """List the kernels, or describe one: its config keys, and its arrays for the given workload."""
    if name is None:
        listed = [{"name": k.name, "home": k.home, "summary": k.summary} for k in map(load_kernel, kernel_names())]
        return (
            show_json(listed)
            if json
            else show(Table([list(k.values()) for k in listed], ["kernel", "home chip", ""], 3))
        )
    with guarding(found := load_kernel(name)):
        about = _describe(found, workload)
    if json:
        return show_json(about)
    keys = [
        [
            key,
            "auto" if own["default"] is None else format_value(own["default"]),
            own["vendor_name"] or "",
            own["description"],
        ]
        for key, own in about["config"].items()
    ]
    arrays = [[key, str(own["shape"]), own["type"], own["meaning"]] for key, own in about["arrays"].items()]
    fields = [[key, format_value(own["default"]), own["description"]] for key, own in about["fields"].items()]
    return show(
        f"{about['name']}: {about['summary']} (home chip: {about['home']})",
        Table(keys, ["config key", "default", "vendor's name", "meaning"], 4),
        *([Table(fields, ["--field", "default", "meaning"], 3)] if fields else []),
        f"Arrays for {describe_workload(about['workload'])}:",
        Table(arrays, ["array", "shape", "type", "meaning"], 4),
    )


def _describe(kernel: Kernel, workload: dict[str, Any]) -> dict[str, Any]:
    case = read_case(kernel, workload)
    problem = with_advice(case, kernel.pose)
    for note in model_notes(case):
        remark(note)
    schema = kernel.config.model_json_schema().get("properties", {})
    config = {}
    for key, own in schema.items():
        choices = [value for part in own.get("anyOf", [own]) for value in part.get("enum", ())]
        meaning = own.get("description", "") + (f" ({', '.join(map(str, choices))})" if choices else "")
        config[key] = {
            "default": own.get("default"),
            "description": meaning,
            "vendor_name": kernel.vendor_names.get(key),
        }
    arrays = {
        key: {"shape": list(a.shape), "type": a.format, "meaning": a.meaning} for key, a in problem.arrays().items()
    }
    shape = problem.output(np.broadcast_to(np.float32(0), problem.output_shape)).shape
    arrays["out"] = {"shape": list(shape), "type": problem.output_format, "meaning": "the output"}
    for key, output in problem.declared("output").items():
        arrays[key] = {"shape": list(output.shape), "type": output.format, "meaning": f"an output, {output.meaning}"}
    for key, tensor in problem.outputs.items():
        arrays.setdefault(key, {"shape": list(tensor.shape), "type": tensor.format, "meaning": "another output"})
    fields = {
        key: {"default": own.get("default"), "description": own.get("description", "")}
        for key, own in problem.workload.model_json_schema()["properties"].items()
        if key in problem.workload.own_fields()
    }
    about = {"schema": 1, "name": kernel.name, "summary": kernel.summary, "home": kernel.home, "config": config}
    return about | {
        "workload": problem.workload.model_dump(mode="json"),
        "fields": fields,
        "arrays": arrays,
        "backends": ["numpy", *kernel.backends],
    }


def models(
    name: Annotated[
        str | None, Argument(metavar="[MODEL]", help="A name, a config.json or its folder; default: list them")
    ] = None,
    json: Json = False,
) -> None:
    """List the built-in models, or show how one model is read: its layers, and what is not modelled."""
    if name is not None:
        return _show_layers(load_model(name), json)
    found = [load_model(own) for own in model_names()]
    rows = [_model_row(model) for model in found]
    if json:
        return show_json([row | {"notes": model.notes} for row, model in zip(rows, found, strict=True)])
    cells = [[*map(str, list(row.values())[:-1]), format_bytes(row["kv_bytes_per_token"])] for row in rows]
    notes = "\n".join(note for model in found for note in model.notes)
    return show(Table(cells, ["model", *list(rows[0])[1:-1], "16-bit KV a token"]), notes)


def _model_row(model: Model) -> dict[str, Any]:
    layer, attending = model.pick(None)[1], model.attending.values()
    return (
        {"name": model.name, "layers": len(model.layers), "windowed": sum(bool(own.window) for own in attending)}
        | {"heads_q": layer.heads_q, "heads_kv": layer.heads_kv, "head_dim": _widths(layer)}
        | {"kv_bytes_per_token": round(2 * sum(own.cached_elements for own in attending)) * model.causal}
    )


def _widths(layer: Layer) -> int | str:
    if layer.latent:
        return f"MLA {sum(layer.latent)}/{layer.latent.rank}"
    return layer.head_dim if layer.head_dim == layer.head_dim_v else f"{layer.head_dim}/{layer.head_dim_v}"


def _show_layers(model: Model, json: bool) -> None:
    numbers: dict[Layer | str, list[int]] = {}
    for number, layer in enumerate(model.layers):
        numbers.setdefault(layer, []).append(number)
    groups = [{"layers": own} | _layer_row(layer, model.causal) for layer, own in numbers.items()]
    if json:
        return show_json({"schema": 1, "name": model.name, "groups": groups, "notes": model.notes})
    columns = ["layers", "kind", "cache", "heads_q", "heads_kv", "head_dim"]
    cells = [[format_value(group.get(column)) for column in columns] for group in groups]
    return show(f"{model.name}: {len(model.layers)} layers", Table(cells, columns, 3), "\n".join(model.notes))


def _layer_row(layer: Layer | str, causal: bool) -> dict[str, Any]:
    if isinstance(layer, str):
        return {"kind": layer}
    cache = "its own" if layer.cache_owner is None else f"layer {layer.cache_owner}'s"
    cache += ", and an indexer's" if layer.indexer else ""
    heads = {"heads_q": layer.heads_q, "heads_kv": layer.heads_kv, "head_dim": _widths(layer)}
    return {"kind": layer.kind, "cache": cache if causal else "none"} | heads
