"""Notes on a run of a model whose flags or settings may not do what the user expects."""

from collections import Counter
from collections.abc import Iterator

from kernels_ref.problems.workload import FEATURES, Workload
from perfsim._request.case import Case
from perfsim._request.forms import ABSORBED, EXPANDED, INDEXER, SELECTION, WHOLE_MLA
from perfsim._request.models.layers import Layer


def remarks(case: Case, shown: Workload) -> list[str]:
    return [note for source in (_mask, _window, _form, _coverage, _flattened) for note in source(case, shown)]


def model_notes(case: Case) -> list[str]:
    return [f"Of {case.model.name}, {what}." for what in unmodelled(case)] if case.model else []


def unmodelled(case: Case) -> list[str]:
    """What the figures leave out of the model, whether any kernel would or just this one."""
    assert case.model is not None
    who, layers = case.kernel.name + " in the expanded form" * (case.form is EXPANDED), len(case.model.layers)
    return [
        *(f"{n} of its {layers} layers have {what.format(who)}" for what, n in lacking(case).items()),
        *case.model.unmodelled,
    ]


def lacking(case: Case) -> Counter[str]:
    """What becomes of each feature that the kernel lacks, and in how many layers."""
    found: Counter[str] = Counter()
    for layer, count in Counter(case.layers.values()).items() if case.form not in (INDEXER, SELECTION) else ():
        own, carried = case.adjusted(layer), case.carried(layer)
        found.update({_instead(name, own): count for name in own.features if name not in carried})
    return found


def served_form(case: Case) -> str:
    """The form of MLA in which a server would make this call."""
    if case.model is None or case.form is not ABSORBED or "latent" in case.own:
        return case.settings.mla_form
    layer, w = case.adjusted(case.layer[1]), case.parsed(case.fields())
    return "expanded" if layer.latent and not layer.top_k and _is_prefill(layer, w) else "absorbed"


def _instead(feature: str, layer: Layer) -> str:
    """What becomes of a feature that a kernel lacks. The kernel's name goes between the braces."""
    return {
        "top_k": f"sparse attention (top-k: index_topk {layer.selects}), which is not modelled by {{}}: it is timed as "
        + ("a sliding window" if layer.pool else "dense attention")
        + ", without the indexer",
        "sinks": "attention sinks, which {} lacks. They add no cache and no matmul",
        "attention_chunk": f"chunked attention (attention_chunk_size {layer.window}), which {{}} takes as a sliding "
        "window of one chunk: an upper bound",
    }[feature]


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _mask(case: Case, shown: Workload) -> Iterator[str]:
    if case.model and case.model.causal and not shown.causal and max(shown.queries) > 1:
        yield f"{case.model.name} is causal, but this run is not. Add --causal to mask it."


def _window(case: Case, shown: Workload) -> Iterator[str]:
    # A compressed layer's window follows the length, which a user's arrays give only after the fields are made.
    for name in ("window", "top_k") if case.layer[1].pool and case.form.features else ():
        if (keys := case.fields().get(name)) and keys != (own := getattr(shown, name)):
            yield f"This run's {name} is {own}, but the layer reads {keys} keys. Give --seq-kv too."


def _form(case: Case, shown: Workload) -> Iterator[str]:
    layer = case.layer[1]
    if case.form is ABSORBED and layer.latent and shown.latent and not shown.top_k and _is_prefill(layer, shown):
        yield (
            f"This is MLA's absorbed form, {shown.head_dim}/{shown.head_dim_v}. Servers prefill in the expanded form, "
            f"{layer.head_dim + layer.latent.rope}/{layer.head_dim_v}, which is less work: add --mla-form expanded."
        )
    elif case.form is EXPANDED and layer.latent:
        if not _is_prefill(layer, shown):
            yield "Servers decode in MLA's absorbed form, which reads the latent cache itself: use --mla-form absorbed."
        if shapes := [flag(name) for name in ("heads_kv", "head_dim", "head_dim_v", "latent") if name in case.own]:
            yield f"The KV cache is counted as the model's latent, whatever is given for {' and '.join(shapes)}."
    elif case.settings.mla_form == "expanded" and not (
        case.form is EXPANDED and any(own.latent for own in case.layers.values())
    ):
        why = "this model has no MLA layer" if case.form is EXPANDED else f"{case.kernel.name} is not plain attention"
        instead = " Its config chooses the form." if case.form is WHOLE_MLA else ""
        yield f"--mla-form has no effect, as {why}.{instead}"


def _is_prefill(layer: Layer, w: Workload) -> bool:
    """Whether expanding every key takes fewer multiplications than absorbing, which projects every query."""
    assert layer.latent is not None
    both = layer.head_dim + layer.head_dim_v
    saved_a_pair, projection = 2 * layer.latent.rank - both, layer.latent.rank * both
    return any(
        queries > 1 and keys and queries * keys * saved_a_pair >= (keys - queries) * projection
        for queries, keys in set(zip(w.queries, w.keys_each, strict=True))
    )


def _coverage(case: Case, _: Workload) -> Iterator[str]:
    assert case.model is not None
    taken, attending = len(case.layers), len(case.model.attending)
    if case.form in (INDEXER, SELECTION):
        what = "indexers" if case.form is INDEXER else "selections"
        yield f"The total time is that of the model's {taken} {what} alone, and the KV cache is the whole model's."
        if (indexer := case.layer[1].indexer) and indexer.ratio > 1:
            yield f"This run scores every token, an upper bound: the model's indexer scores one in {indexer.ratio}."
    elif taken < attending:
        yield f"The total time covers only {taken} of {attending} attention layers: those with {case.form.needs}."


def _flattened(case: Case, _: Workload) -> Iterator[str]:
    layers = [case.form.fields(layer) for layer in dict.fromkeys(case.layers.values())]
    for name in (name for name in case.own if name not in FEATURES):
        if len(values := dict.fromkeys(str(fields.get(name) or "none") for fields in layers)) > 1:
            yield f"{flag(name)} holds for every layer in the totals, though the model's have {' or '.join(values)}."
