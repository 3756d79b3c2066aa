"""The text of Triton's intermediate forms, as nested lines. The Python bindings show too few attributes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from kernels_ref._frontends.triton.ttir.tree import Location, Place


@dataclass
class Line:
    """An operation or a label. The text of one with regions goes on after the last of them."""

    text: str
    location: Location = ()
    regions: "list[list[Line]]" = field(default_factory=list)


def functions(text: str) -> list[Line]:
    locate, stack = _locator(text), [Line("", regions=[[]])]
    for written in map(str.strip, text.splitlines()):
        if not written or written.startswith("#"):
            continue
        own, found, location = written.rpartition(" loc(")
        opens = written.endswith("{")
        if opens or not found or written.startswith("^"):
            own, location = written, ""
        if own.startswith("}"):
            line = stack.pop()
            line.text += " " + own.lstrip("})")
        else:
            stack[-1].regions[-1].append(line := Line(own))
        line.location = locate(location)
        if opens:
            line.regions.append([])
            stack.append(line)
    return [line for module in stack[0].regions[0] for line in module.regions[0] if line.text.startswith("tt.func")]


def _locator(text: str) -> Callable[[str], Location]:
    aliases = dict(re.findall(r"^(#loc\d*) = (.*)$", text, re.MULTILINE))

    @cache
    def locate(written: str) -> Location:
        places: list[Place] = []
        for alias, file, line, column in re.findall(r'(#loc\d*)|"([^"]*)":(\d+):(\d+)', written):
            places += locate(aliases[alias]) if alias else [Place(file, int(line), int(column))]
        return tuple(places)

    return locate
