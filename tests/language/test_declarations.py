"""What problems and kernels say of themselves: workloads, outputs, marks, and plans with alternatives."""

from dataclasses import replace

import numpy as np
import pytest
from toys import launch, toy

import perfsim
from kernels_ref import (
    Attention,
    Check,
    Config,
    Generation,
    Items,
    Kernel,
    KernelError,
    Launch,
    Mark,
    Plan,
    Task,
    Tensor,
    Workload,
    execute,
)


class Scaled(Workload):
    factor: float = 2.0


class ScaledQueries(Attention):
    """Two outputs: the queries times a factor, and each row's sum."""

    workload_type = Scaled

    @property
    def outputs(self):
        return {"out": self.out, "sums": Tensor("sums", (*self.out.shape[:3], 1), "fp32", "output")}

    def check_outputs(self, arrays, outputs):
        expected = {"out": arrays["q"] * self.workload.factor, "sums": arrays["q"].sum(axis=-1, keepdims=True)}
        error = max(np.abs(outputs[name] - expected[name]).max() for name in expected)
        return Check(bool(error < 1e-4), float(error))


def scaler(with_sums):
    def body(core, q, out, sums, factor):
        queries = core.load(q)
        core.store(out, queries * factor)
        if with_sums:
            core.store(sums, core.row_sum(queries))

    def plan(problem, config, chip):
        views = {name: tensor.at() for name, tensor in problem.outputs.items()}
        task = Task(body, q=problem.q.at(), factor=problem.workload.factor, **views)
        return Plan([Launch("scale", Items.grid([task], 1, problem.workload.heads_q))])

    return Kernel("scaler", plan, problem=ScaledQueries)


def test_a_problem_has_its_own_fields_and_several_outputs():
    workload = {"heads_q": 3, "seq_q": 5, "factor": 4}
    done, result = (
        execute(scaler(True), workload, check=True),
        perfsim.simulate(scaler(True), None, workload, check=True),
    )
    assert done.check.passed and result.check["passed"] and result.workload["factor"] == 4
    assert (done.outputs["sums"].shape, result.write_bytes("dram", "sums")) == ((1, 3, 5, 1), 60)
    assert (
        perfsim.sweep(scaler(True), None, {"seq_q": 5}, vary={"factor": [1, 2]}, jobs=1).column("error") == [None] * 2
    )


def test_every_output_has_to_be_written():
    with pytest.raises(KernelError, match=r"never written; the first is sums\[0, 0, 0, 0\]"):
        execute(scaler(False))
    with pytest.raises(KernelError, match="the output 'sums' is never written"):
        perfsim.simulate(scaler(False))


def test_a_kernel_says_whose_constants_it_borrows_and_what_its_marks_are():
    plain = Kernel("mine", lambda *_: Plan([launch(Task(lambda core: core.mark("polish")), heads=4)]))
    declared = replace(plain, generations={"mine": Generation(borrows=("other",))}, marks={"polish": Mark(vector=True)})
    profile = perfsim.Profile.parse({"chips": {"toy": {"generations": {"other": {"constants": {"polish": 5000}}}}}})
    before, after = (perfsim.simulate(kernel, toy(), profile=profile) for kernel in (plain, declared))
    assert (before.basis, before.time_us) == ("datasheet", pytest.approx(1))
    assert (after.basis, after.time_us, after.bound) == ("transferred", pytest.approx(6), "vector")


def test_a_simulation_keeps_the_fastest_alternative_that_fits():
    class Rows(Config):
        rows: int = 300

    def plan(problem, config, chip):
        others = [{"rows": rows} for rows in (10**6, 100, 200)] if config.rows == 300 else []
        return Plan([launch(Task(lambda core: core.full(config.rows, 64)))], alternatives=others)

    result = perfsim.simulate(Kernel("mine", plan, Rows), toy(), timeline=True)
    assert (result.config, result.time_us) == ({"rows": 100}, pytest.approx(1.1))
