"""Programs written straight in the IR, with no front end: it is not only for attention."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
from toys import L2, toy

import kernels_ref.interface
import perfsim
from kernels_ref import ir
from kernels_ref._executor.memory import Contents, Memory, Where, Window
from kernels_ref.ir import Access, Affine, Load, Loop, Matmul, Program, Span, Store, Vector, coordinate, parameter
from perfsim._model.call import Conditions, play
from perfsim._model.recording import Recording


def buffer(name, rows, width):
    return ir.Buffer(name, rows, width, "fp32", 4 * rows * width)


def span(stop, size=None, loop=None, first=0):
    return Span(Affine(first), Affine(stop), size or stop, loop)


def run(program, parameters, task, coordinates, chip=None, **options):
    """The counts, the cycles, and the bytes that reach DRAM."""
    chip, groups = toy(chip), [ir.Tasks(program, np.array(parameters, np.int64))]
    launch = ir.Launch("bare", groups, np.array(task), np.array(coordinates, np.int32), cores=4, **options)
    counts = ir.count(launch, chip=chip)
    (played,) = play(Recording([launch], [counts], chip), Conditions(chip, {})).launches
    return counts, round(played.seconds * 1e9, 6), {name: reach[-1] for name, reach in played.reads.items()}


def test_a_matmul_is_two_nested_loops():
    a, b, c = buffer("a", 64, 96), buffer("b", 96, 64), buffer("c", 64, 64)
    left = Access(a, span(32), span(96, 32, loop=1), base=coordinate(0, 32))
    right = Access(b, span(96, 32, loop=1), span(64, 32, loop=0))
    out = Access(c, span(32), span(64, 32, loop=0), base=coordinate(0, 32))
    inner = Loop(parameter(0), (Load(left), Load(right), Matmul((32, 32, 32), "fp32")))
    counts, cycles, _ = run(Program(Loop(Affine(2), (inner, Store(out)))), [[3]], [0], [[1]])
    assert (counts.flops, counts.read, counts.written) == (2 * 32 * 64 * 96, {"a": 24576, "b": 24576}, {"c": 8192})
    assert cycles == 6 * (2 * 64 + 100 + 64) + 64 + 100

    *_, dram = run(
        Program(Loop(Affine(2), (inner, Store(out)))), [[3]], [0, 0], [[0], [1]], L2 | {"caches.l2.capacity": "1 MiB"}
    )
    assert dram == {"a": a.size, "b": b.size, "c": 0}


def test_an_rms_norm_reads_its_weights_from_dram_once():
    x, weight, y = buffer("x", 100, 64), buffer("weight", 1, 64), buffer("y", 100, 64)
    rows = Span(Affine(), parameter(0), 16)
    program = Program(
        Load(Access(x, rows, span(64), base=coordinate(0, 16))),
        Load(Access(weight, span(1), span(64))),
        Vector("alu", 3 * 16 * 64),
        Store(Access(y, rows, span(64), base=coordinate(0, 16))),
    )
    counts, _, dram = run(program, [[16], [4]], [0] * 6 + [1], [[n] for n in range(7)], L2)
    assert (counts.read, counts.written) == ({"x": x.size, "weight": 7 * 256}, {"y": y.size})
    assert dram == {"x": x.size, "weight": 256, "y": 0}


def test_a_gather_gives_the_rows_of_its_table_and_fetches_each_once():
    source, indices = buffer("source", 50, 32), np.random.default_rng(0).integers(0, 50, 64)
    table = ir.Table.of(np.arange(64), indices, page=1)
    access = Access(source, span(32, 8, loop=0), span(32), table=table, entry=coordinate(0, 32))
    counts, _, dram = run(Program(Loop(Affine(4), (Load(access),))), [[]], [0, 0], [[0], [1]], L2)
    assert (counts.read["source"], dram["source"]) == (64 * 128, len(set(indices)) * 128)

    values = np.arange(50 * 32.0).reshape(50, 32)
    (tile,) = Window(Memory(lambda _: Contents(values)), access, [Where([], [1])]).load([2])
    np.testing.assert_array_equal(tile, values[indices[48:56]])


def test_an_inner_loop_and_its_tiles_may_be_uneven():
    x = buffer("x", 64, 16)
    visits, heights = [0, 3, 3, 4], [0, 1, 9, 11, 15]
    rows = Span(Affine(), Affine(15), 8, 1, Affine(len(visits)))
    inner = Loop(Affine(4), (Load(Access(x, rows, span(16))), Vector("alu", 640)), 0, Affine(0))
    program = Program(Loop(Affine(3), (inner, Vector("alu", 64))))
    counts, cycles, dram = run(program, [[]], [0], [[]], edges=np.array(visits + heights))
    assert counts.read == dram == {"x": 15 * 64}
    assert cycles == 15 + 4 * (100 + 10) + 3


@pytest.mark.parametrize(("strands", "cycles"), [(np.inf, 64), (2, 64), (1, 96), (0.5, 192)])
def test_few_strands_cannot_keep_the_units_busy(strands, cycles):
    program = Program(Loop(Affine(1), (Matmul((32, 32, 32), "fp32"), Vector("alu", 32 * 64))))
    assert run(program, [[]], [0], [[]], {"exposed": 0}, overlap=True, strands=strands)[1] == cycles


def test_a_spill_crosses_the_port_and_is_no_traffic():
    counts, cycles, _ = run(Program(Vector("alu", 64), ir.Spill(640)), [[]], [0], [[]])
    assert (cycles, counts.read, counts.written) == (1 + 10, {}, {})


def test_aliases_are_counted_apart_and_cached_together():
    first = buffer("first", 8, 16)
    second = dataclasses.replace(first, name="second", alias_of="first")
    program = Program(*(Load(Access(own, span(8), span(16))) for own in (first, second)))
    counts, _, dram = run(program, [[]], [0], [[]], L2)
    assert (counts.read, dram) == ({"first": 512, "second": 512}, {"first": 512, "second": 0})


def test_a_loop_stays_one_node_however_long_it_runs():
    def sizes(keys):
        call = kernels_ref.interface.prepare("flash", "h100", {"batch": 200, "seq_kv": keys})
        return [len(tasks.program.ops) for launch in call.launches for tasks in launch.groups], call.operations

    (short, few), (long, many) = sizes("1k"), sizes("1m")
    assert short == long and many > 500 * few


@pytest.mark.parametrize(
    "folder", [(kernels_ref, "ir"), (kernels_ref, "_executor"), (perfsim, "_model"), (perfsim, "_folding")], ids=str
)
def test_the_core_has_no_word_for_attention_or_a_vendor(folder):
    words = r"\b(heads?|sequences?|tokens?|prefix|query|softmax|attention|nvidia|tenstorrent|ascend|h100|wormhole)\b"
    every = Path(folder[0].__file__).with_name(folder[1]).rglob("*.py")
    files = [file for file in every if file.stem not in ("formats", "errors")]
    text = "".join(file.read_text() for file in files).replace("Sequence", "")
    assert files and not re.findall(words, text, re.IGNORECASE)
