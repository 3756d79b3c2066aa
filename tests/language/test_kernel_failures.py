"""Whatever a user's kernel does is an error at the user's line, in every command."""

import json
from pathlib import Path

import pytest
from toys import DATA, TILE, launch, play

import perfsim
from kernels_ref import Blocks, KernelError, Peer, Task, Tensor

KERNEL = """import sys, pydantic
from kernels_ref import *
class Stop(BaseException): pass
pass  # import
class Mine(Config):
    tile: int = 1
    @pydantic.model_validator(mode="after")
    def checked(self):
        pass  # validator
        return self
class Variant(Attention):
    def __init__(self, workload):
        super().__init__(workload)
        pass  # problem
    @property
    def flops(self):
        pass  # flops
        return 2
    def check(self, arrays, output):
        pass  # oracle
def body(core, q, out):
    pass  # body
    core.store(out, core.load(q))
def space(problem, chip):
    pass  # space
    return {"tile": [1, 2]}
def plan(problem, config, chip):
    task = Task(body, q=problem.q.at(), out=problem.out.at())
    pass  # plan
    return Plan([Launch("copy", Items.grid([task], problem.workload.batch, 1))])
K = Kernel("mine", plan, Mine, problem=Variant, space=space)
"""
EVERYWHERE = ["import", "validator", "problem", "flops", "plan", "body"]
CASES = [(place, command) for place in EVERYWHERE for command in ("run", "exec", "sweep", "tune")]
CASES += [("space", "tune"), ("oracle", "run --check"), ("oracle", "exec --check")]


def planted(place, statement):
    """Write the kernel with a statement at a place, and return its line."""
    Path("k.py").write_text(KERNEL.replace(f"pass  # {place}", statement))
    return KERNEL[: KERNEL.index(f"# {place}")].count("\n") + 1


@pytest.mark.parametrize(("place", "command"), CASES)
def test_an_exit_or_any_exception(place, command, cli):
    for statement, said in (
        ("sys.exit(0)", "the kernel calls sys.exit(0)"),
        ("raise Stop", "Stop"),
        ("{}[1]", "KeyError"),
    ):
        line = planted(place, statement)
        assert f"k.py:{line}: {said}" in cli(f"{command} k.py", status=2).stderr


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_sweep_keeps_its_other_rows_and_tries_the_failed_one_again(jobs, cli):
    line = planted("plan", "problem.workload.batch == 2 and not __import__('os').path.exists('mended') and sys.exit()")
    command = "sweep k.py --vary batch=1,2,3 --out s.csv"
    assert f"k.py:{line}: " in cli(f"{command} -j {jobs}", status=2).stderr
    assert perfsim.Sweep.load("s.csv").column("error_kind") == [None, "kernel", None]
    Path("mended").touch()
    cli(command)
    assert all(perfsim.Sweep.load("s.csv").column("time_us"))


@pytest.mark.parametrize(
    ("place", "statement", "command", "message"),
    [
        ("plan", "return Plan([None])", "run", "gives None as a launch"),
        ("plan", "return Plan(Launch('a', Items.grid([task], 1, 1)))", "run", "Put it in a list"),
        ("plan", "return Plan([Launch('a', [task])])", "run", "Items.grid"),
        ("plan", "return Plan([Launch('a', Items.grid([body], 1, 1))])", "run", "as a task"),
        ("plan", "return Plan([], facts=3)", "run", "cannot be used"),
        ("plan", "return Plan([], alternatives=[3])", "run", "3 as an alternative"),
        ("body", "yield", "run", "never runs"),
        ("flops", "return 'many'", "run", "flops is 'many'"),
        ("space", "return [1, 2]", "tune", "cannot be used"),
        ("space", "return {'tiles': [1]}", "tune", "a key of its config"),
        ("oracle", "return True", "exec --check", "Return Check"),
        ("oracle", "return True", "run --check", "Return Check"),
    ],
)
def test_a_wrong_kind_of_value(place, statement, command, message, cli):
    planted(place, statement)
    error = cli(f"{command} k.py", status=2).stderr
    assert message in error and "k.py:" in error


def test_a_slip_in_an_imported_module_is_at_that_modules_line(cli):
    planted("import", "import broken")
    Path("broken.py").write_text("\nx = (")
    assert "broken.py:2: SyntaxError" in cli("run k.py", status=2).stderr


def test_timing_alone_notices_a_store_to_an_input():
    def body(core, view):
        core.store(view, core.load(view))

    with pytest.raises(KernelError, match=rf"py:{body.__code__.co_firstlineno + 1}: 'k' is an input"):
        play(launch(Task(body, view=Tensor("k", (1, 1, 4, 4), "fp32", "input").at())))


def exchange(last, **options):
    """Four messages of one size in a loop, and then one of another, which is received as `last`."""

    def sends(core, view, blocks, peer):
        for block in core.loop(blocks):
            core.send(peer, core.load(view[block]))
        core.send(peer, core.full(2, 8))

    def receives(core, view, blocks, peer):
        for block in core.loop(blocks):
            core.receive(peer, view[block])
        core.receive(peer, core.like(*last))

    shared = {"view": DATA.at(), "blocks": Blocks(0, 128, 32)}
    return play(launch(Task(sends, rank=1, peer=Peer(0), **shared), Task(receives, peer=Peer(1), **shared)), **options)


@pytest.mark.parametrize("exact", [False, True])
def test_timing_alone_pairs_each_receive_with_its_send(exact):
    assert not exchange((2, 8, "fp32"), exact=exact).notes
    assert "in 32 bytes" in exchange((2, 8, "bf16"), exact=exact).notes[0]
    with pytest.raises(KernelError, match=r"failures.py:\d+: this receive expects .* 128 bytes, but .* in 64"):
        exchange((4, 8, "fp32"), exact=exact)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda core, tile: core.matmul(tile, tile, mode="hifi_4"), "matmul mode 'hifi_4'"),
        (lambda core, tile: core.exp(tile, mode="exakt"), "Did you mean 'exact'"),
        (lambda core, tile: core.exp(tile, mode="mma"), "exp mode 'mma'"),
        (lambda core, tile: core.matmul(tile, tile, mode="hifi4"), None),
        (lambda core, tile: core.matmul(tile, tile, mode="wide"), None),
        (lambda core, tile: core.matmul(tile, tile, mode="own"), None),
    ],
)
def test_a_mode_that_no_chip_has_gets_a_note(use, message):
    task = Task(lambda core, view: use(core, core.load(view)), view=TILE)
    notes = play(launch(task), chip={"units.matrix.rates.matmul/own": "8 FLOP/cycle"}).notes
    notes = [note for note in notes if "no chip has" in note]
    assert message in notes[0] if message else not notes


def test_os_exit_does_not_pass_for_success(cli):
    line = planted("plan", "import os; os._exit(0)")
    assert f"k.py:{line}" in cli("sweep k.py --jobs 1", status=2).stderr


def test_what_a_kernel_prints_stays_out_of_json(cli):
    planted("plan", "print('planning')")
    done = cli("run k.py --json")
    assert json.loads(done.stdout)["kernel"] == "mine" and "planning" in done.stderr
