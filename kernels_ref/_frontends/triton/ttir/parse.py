"""From TTIR's lines to a tree. Calls are written out, early returns become branches, and invariants leave loops."""

import re
from collections import ChainMap
from collections.abc import Sequence
from functools import lru_cache

from kernels_ref._frontends.triton.ttir.idioms import join_float_atomics
from kernels_ref._frontends.triton.ttir.text import Line, functions
from kernels_ref._frontends.triton.ttir.tree import ACCESSES, DOT, LOOPS, Block, Op, Var
from kernels_ref._frontends.triton.ttir.types import BOOL, TYPE, Type, types_in

_NAME = r"%[\w.$-]+(?:#\d+)?"
_ENDS = ("scf.yield", "scf.condition", "tt.return", "tt.reduce.return", "tt.scan.return")
# They order a program's threads, or talk to the compiler or the console. None changes a value or a count.
_SKIPPED = ("llvm.intr.assume", "gpu.barrier", "ttg.barrier", "ttg.local_barrier", "tt.print", "tt.assert")
# The assembly of `gdc_wait` and its kin, by which a launch may begin before the last has ended.
_BETWEEN_LAUNCHES = ' "griddepcontrol.'

Names = ChainMap[str, Var]


@lru_cache(256)
def parse(text: str, floats: bool) -> Block:
    """The kernel, whose arguments are the block's. Without `floats`, it is to be run with their values unknown."""
    found = {re.findall(r'@("[^"]*"|[^(]*)', line.text)[0]: line for line in functions(text)}
    kernel = next(line for line in found.values() if line.text.startswith("tt.func public"))
    declared = _declared(kernel.text)
    body = _Parser(found).block(kernel.regions[0], ChainMap(declared), list(declared.values()))
    for block in () if floats else (body, *(own for op in body.walk() for own in op.blocks)):
        join_float_atomics(block)
    return body


class _Parser:
    def __init__(self, callees: dict[str, Line]) -> None:
        self._callees = callees

    def block(self, region: list[Line], names: Names, arguments: Sequence[Var] = (), start: int = 0) -> Block:
        """A region, from one of its lines to its end. Each jump is followed, so lines that two reach come twice."""
        block, names, at = Block(list(arguments)), names.new_child(), start
        while at < len(region):
            line, at = region[at], at + 1
            if line.text.startswith("^"):
                names.update(declared := _declared(line.text))
                block.arguments = list(declared.values())
                continue
            made, name, text = re.findall(r'^(?:(%[^=]*) = )?"?([\w.]+)"?(.*)', line.text)[0]
            if name == "cf.br":
                at = _jump(region, text, names)
            elif name == "cf.cond_br":
                return self._fork(block, region, line, text, names)
            elif name in _ENDS:
                block.yields = _operands(text, names)
                break
            elif name not in _SKIPPED and not text.startswith(_BETWEEN_LAUNCHES):
                _bind(made, self._add(block, Op(name, [], [], text, line.location), line, names), names)
        return block

    def _fork(self, block: Block, region: list[Line], line: Line, text: str, names: Names) -> Block:
        condition, *targets = text.split("^")
        op = Op("scf.if", _operands(condition, names), [], "", line.location)
        for target in targets:
            own = names.new_child()
            op.blocks.append(self.block(region, own, start=_jump(region, "^" + target, own)))
        op.results = block.yields = _like(op.blocks[0].yields)
        block.ops.append(op)
        return block

    def _add(self, block: Block, op: Op, line: Line, names: Names) -> list[Var]:
        """Complete an operation, and add it to a block. Returns its results."""
        carried = re.findall(rf"({_NAME}) = ", op.text)
        op.operands = _operands(re.sub(rf"{_NAME} = ", "", op.text), names)
        if op.name == "tt.call":
            callee = self._callees[re.findall(r'@("[^"]*"|[^(]*)', op.text)[0]]
            body = self.block(callee.regions[0], ChainMap(dict(zip(_declared(callee.text), op.operands, strict=True))))
            block.ops += body.ops
            return body.yields
        # A `for` loop's index has the type of its step, which comes just before what it carries.
        arguments = dict(zip(carried, _like(op.operands[len(op.operands) - len(carried) :]), strict=True))
        op.blocks = [self.block(own, names.new_child(arguments), list(arguments.values())) for own in line.regions]
        if op.name == "scf.if":
            op.blocks += [Block([])] * (2 - len(op.blocks))
            op.results = _like(op.blocks[0].yields)
        elif op.name in LOOPS:
            op.results = _like(op.blocks[0].yields[op.name == "scf.while" :])
            block.ops += _hoist(op)
        else:
            op.results = [Var(type) for type in _result_types(op)] if line.text.startswith("%") else []
        block.ops.append(op)
        return op.results


def _result_types(op: Op) -> list[Type]:
    if op.name == "tt.make_tensor_descriptor":
        shape = tuple(map(int, re.findall(r"(\d+)x", op.text.rpartition(" : ")[2])))
        return [Type(shape, op.operands[0].type.number, "descriptor")]
    signature = op.text.rpartition(" : ")[2] if " : " in op.text else "i1"  # `true` and `false` name no type
    stated = types_in(re.split(r"->| to ", signature)[-1])
    if not stated:
        raise op.slip(f"perfsim cannot run {op.name} on the type {signature}.")
    match op.name:
        case "tt.load":
            return [op.tile]
        case "arith.cmpi" | "arith.cmpf":
            return [Type(stated[0].shape, BOOL)]
        case "tt.addptr" | "arith.select":
            return [op.operands[op.name == "arith.select"].type]
        case "tt.split" | "arith.mulsi_extended" | "arith.mului_extended":
            return stated * 2
    return stated


def _hoist(loop: Op) -> list[Op]:
    """Take out the arithmetic that is the same in every iteration, as the compiler's later stages do."""
    hoisted = []
    for block in loop.blocks:
        varying, kept = set(block.arguments), []
        for op in block.ops:
            if op.blocks or op.name in (*ACCESSES, DOT) or varying.intersection(op.operands):
                varying.update(op.results)
                kept.append(op)
            else:
                hoisted.append(op)
        block.ops = kept
    return hoisted


def _jump(region: list[Line], target: str, names: Names) -> int:
    """Give a label's arguments their values. Returns the number of the line after it."""
    label = re.findall(r"\^\w+", target)[0]
    at = next(at for at, line in enumerate(region) if re.match(rf"{re.escape(label)}\b", line.text))
    names.update(zip(_declared(region[at].text), _operands(target, names), strict=True))
    return at + 1


def _declared(text: str) -> dict[str, Var]:
    return {name: Var(types_in(type)[0]) for name, type in re.findall(rf"({_NAME}): ({TYPE})", text)}


def _operands(text: str, names: Names) -> list[Var]:
    return [names[name] for name in re.findall(_NAME, re.sub(r'"[^"]*"', "", text))]


def _bind(made: str, results: list[Var], names: Names) -> None:
    """Results are named one by one, or together: `%x:2` stands for `%x#0` and `%x#1`."""
    spelt = []
    for name, count in re.findall(rf"({_NAME})(?::(\d+))?", made):
        spelt += [f"{name}#{number}" for number in range(int(count))] if count else [name]
    names.update(zip(spelt, results, strict=False))


def _like(others: Sequence[Var]) -> list[Var]:
    return [Var(other.type) for other in others]
