"""Showing a result as text or as HTML. Both come from the same tables, and names stay plain text in each."""

import io
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

from hwspecs.support.units import format_bytes
from kernels_ref.problems.workload import Workload
from perfsim._results.result import WRITE_BACK, Result, Shortcut

if TYPE_CHECKING:
    from rich.console import RenderableType


class Table(NamedTuple):
    """Rows of text. Without `columns`, it is a list of names and values."""

    rows: Sequence[Sequence[str]]
    columns: Sequence[str] = ()
    left: int = 1
    """How many columns are aligned left; the rest are numbers."""

    def rich(self) -> "RenderableType":
        from rich import box, table
        from rich.text import Text

        style = box.SIMPLE_HEAD if self.columns else None
        shown = table.Table(
            box=style,
            show_header=bool(self.columns),
            show_edge=False,
            pad_edge=False,
            collapse_padding=bool(self.columns),
        )
        for number, name in enumerate(self.columns or ("", "")):
            left = number < self.left or not self.columns
            dim = "dim" if not self.columns and not number else ""
            shown.add_column(Text(name), justify="left" if left else "right", overflow="fold", style=dim)
        for row in self.rows:
            shown.add_row(*(Text(printable(cell)) for cell in row))
        return shown

    def html(self) -> str:
        def line(cells: Iterable[str], tag: str) -> str:
            sides = ("left" if n < self.left or not self.columns else "right" for n in range(1000))
            parts = (f'<{tag} style="text-align:{s}">{escape(c)}</{tag}>' for c, s in zip(cells, sides, strict=False))
            return f"<tr>{''.join(parts)}</tr>"

        head = f"<thead>{line(self.columns, 'th')}</thead>" if self.columns else ""
        return f"<table>{head}<tbody>{''.join(line(row, 'td') for row in self.rows)}</tbody></table>"

    def text(self) -> str:
        return render(self.rich())


def printable(text: str) -> str:
    """Text with no control characters, which a terminal would obey."""
    return "".join(
        " " if unicodedata.category(letter) in ("Cc", "Cs") and letter != "\n" else letter for letter in text
    )


def render(*parts: "RenderableType") -> str:
    from rich.console import Console

    console = Console(file=(buffer := io.StringIO()), width=110, force_jupyter=False, color_system=None)
    for part in parts:
        console.print(part)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def format_time(microseconds: float) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= 10 * scale:
            return f"{microseconds / scale:,.4g} {unit}"
    return f"{microseconds:,.4g} us"


def format_value(value: Any) -> str:
    """A value as it would be typed, with a long list cut short."""
    if isinstance(value, list | tuple):
        return "|".join(map(format_value, value[:6])) + (f"|... ({len(value)} in all)" if len(value) > 6 else "")
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)


def format_settings(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in settings.items() if value is not None)


def describe_workload(workload: Mapping[str, Any]) -> str:
    """The fields that differ from what the others imply."""
    implied = {"head_dim_v": workload["head_dim"], "kv_dtype": workload["dtype"], "layout": "bhsd"}
    implied["scale"] = workload["head_dim"] ** -0.5
    even_at_zero = {"seq_q", "seq_kv", *workload.keys() - Workload.model_fields.keys()}
    return format_settings({k: v for k, v in workload.items() if v != implied.get(k) and (v or k in even_at_zero)})


def describe_check(check: Mapping[str, Any]) -> str:
    verdict = (
        "passed: the output matches the oracle" if check["passed"] else "FAILED: the output differs from the oracle"
    )
    numbers = {key: "not finite" if value is None else value for key, value in check.items() if key != "passed"}
    return f"{verdict} ({format_settings(numbers)})"


def title(result: Result) -> str:
    what_if = " (a what-if)" if result.what_if else ""
    return f"{result.kernel} on {result.hardware}{what_if}: {format_time(result.time_us)}, bound by {result.bound}"


def tables(result: Result) -> list[Table]:
    found = [Table(_summary(result))]
    if result.traffic:
        levels = list(dict.fromkeys(row.level for row in result.traffic))
        sizes = {
            (f"{row.tensor} {way}", row.level): size
            for row in result.traffic
            if row.tensor != WRITE_BACK
            for way, size in (("read", row.read_bytes), ("written", row.write_bytes))
        }
        names = dict.fromkeys(name for (name, _), size in sizes.items() if size)
        rows = [[name, *(f"{sizes.get((name, level), 0):,}" for level in levels)] for name in names]
        if "k read" in names and "v read" in names:
            rows.append(["k + v read", *(f"{result.read_bytes(level, 'k', 'v'):,}" for level in levels)])
        rows.append(["all", *(f"{result.read_bytes(level) + result.write_bytes(level):,}" for level in levels)])
        if result.write_bytes("dram", WRITE_BACK):
            rows.append(["write-back of older data", *(f"{result.write_bytes(at, WRITE_BACK):,}" for at in levels)])
        found.append(Table(rows, ["bytes", *levels]))
    if result.tuning and "ranking" in result.tuning:
        found += _ranking(result.tuning["ranking"])
    if len(result.stages) > 1:
        rows = [
            [
                "  " * (stage.kind == "stage") + stage.name,
                format_time(stage.time_us),
                f"{stage.time_us / result.time_us:.0%}",
            ]
            for stage in result.stages
        ]
        found.append(Table(rows, ["launch and stage", "time", "share"]))
    return found


def _ranking(configs: Sequence[Mapping[str, Any]]) -> list[Table]:
    """An autotuner's configs, each named by the keys that tell them apart."""
    keys = [k for k in configs[0]["config"] if any(own["config"].get(k) != configs[0]["config"][k] for own in configs)]
    rows, refused = list[list[str]](), []
    for own in configs:
        config = format_settings({key: own["config"].get(key) for key in keys})
        if "refusal" in own:
            refused.append(("refused", f"{config}: {own['refusal']}"))
            continue
        slower = own["time_us"] / configs[0]["time_us"] - 1
        verdict = "best" if not rows else "near tie" if own["near_tie"] else f"+{slower:.0%}"
        limits = own["bound"], f"{own['programs_per_core']} ({own['occupancy_limit']})"
        rows.append([config, *limits, format_time(own["time_us"]), verdict, str(own["registers"]), str(own["spills"])])
    columns = ["autotuner's config", "bound by", "programs a core", "time", "", "regs", "spills"]
    return [Table(rows, columns, left=3), *([Table(refused)] if refused else [])]


def _summary(r: Result) -> list[tuple[str, str]]:
    error = "" if r.typical_error_pct is None else f"; typical error {r.typical_error_pct:.1f}%"
    rows = [("model", _model(r.model))] if r.model else []
    rows += [
        ("arguments", format_settings(r.workload)) if r.triton_version else ("workload", describe_workload(r.workload)),
        ("config", format_settings(r.config)),
        (f"Triton {r.triton_version}" if r.triton_version else "plan", format_settings(r.plan)),
        ("rate", _rate(r)),
        (
            "work",
            f"{r.work_items:,} items on {r.cores_active} active cores, "
            f"{format_bytes(r.scratch_bytes)} of scratchpad each",
        ),
        (
            "reduction",
            f"{r.reduction_rounds} rounds, {r.reduction_messages:,} partial results" * (not r.triton_version),
        ),
        ("instructions", ", ".join(f"{count:,} {name}" for name, count in r.instructions.items())),
        ("busy", ", ".join(f"{name} {share:.0%}" for name, share in r.utilization.items())),
        ("cache hits", _hits(r.hit_pct)),
        ("basis", f"{r.basis} ({r.basis_detail}){error}; {r.cache} cache, {r.timing} timing, {r.mode} mode"),
        ("shortcut", _shortcut(r.shortcut)),
        ("check", describe_check(r.check) if r.check else ""),
        *(("note", note) for note in r.notes),
    ]
    return [(name, text) for name, text in rows if text]


def _rate(r: Result) -> str:
    rate, floor = f"{r.tflops:,.4g} TFLOP/s", format_time(r.floor_us)
    if r.triton_version:
        return f"{r.flops:,} FLOPs in dots, {rate}; the floor for those and for its distinct bytes is {floor}"
    return f"{r.tokens_per_s:,.0f} tokens/s, {rate}; the roofline floor is {floor}"


def _hits(rates: Mapping[str, float | None]) -> str:
    return ", ".join(
        f"{cache} is not read" if rate is None else f"{cache} {rate:.1f}% of the bytes read"
        for cache, rate in rates.items()
    )


def _shortcut(shortcut: Shortcut | None) -> str:
    if not (shortcut and shortcut.skipped_share):
        return ""
    share = min(shortcut.skipped_share, 0.999)
    return f"{share:.1%} of the work repeats and was skipped, so the time may be {shortcut.error_pct:.2g}% from --exact"


def _model(model: Mapping[str, Any]) -> str:
    share = f", one of {model['tp']} devices" if model["tp"] > 1 else ""
    total = "" if model["total_us"] is None else f" take {format_time(model['total_us'])} and"
    stages = [f"{row['name']} {format_time(row['time_us'])}" for row in model.get("layer_stages", ())]
    parts = f": {', '.join(stages)}" if len(stages) > 1 else ""
    return (
        f"{model['name']}, layer {model['layer']} ({model['layer_kind']}){share}{parts}. All "
        f"{model['attention_layers']} attention layers{total} keep {format_bytes(model['kv_cache_bytes'])} of KV cache"
    ) + (f", beside {format_bytes(model['weights_bytes'])} of weights" if model.get("weights_bytes") else "")


def as_text(result: Result) -> str:
    return "\n\n".join([printable(f"{title(result)}\n{result.why}"), *(table.text() for table in tables(result))])


def as_html(result: Result) -> str:
    body = "".join(table.html() for table in tables(result))
    return f"<div><h3>{escape(title(result))}</h3><p>{escape(result.why)}</p>{body}</div>"
