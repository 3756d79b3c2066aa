"""RMSNorm: a problem that is not attention, with two outputs."""

import numpy as np
from pydantic import Field

from kernels_ref import Config, Items, Kernel, Launch, Plan, Problem, Task, Workload


class Rows(Workload):
    rows: int = Field(256, ge=1, description="Tokens")
    width: int = Field(1024, ge=1, description="Values a token")
    epsilon: float = Field(1e-6, gt=0, description="Added to the mean square")


class RmsNorm(Problem):
    workload_type = Rows

    def __init__(self, workload):
        super().__init__(workload)
        self.x = self.add_input("x", ("rows", "width"))
        self.gain = self.add_input("gain", ("width",))
        self.out = self.add_output("out", ("rows", "width"))
        self.rstd = self.add_output("rstd", ("rows", 1), "fp32")

    @property
    def tokens(self):
        return self.workload.rows

    def expected_outputs(self, arrays):
        rstd = (np.mean(arrays["x"] ** 2, axis=1, keepdims=True) + self.workload.epsilon) ** -0.5
        return {"out": arrays["x"] * rstd * arrays["gain"], "rstd": rstd}


def normalise(core, x, gain, out, rstd, epsilon):
    values = core.load(x, space="registers")
    factor = core.apply(lambda total: 1 / np.sqrt(total / values.width + epsilon), core.row_sum(values * values))
    core.store(rstd, factor)
    core.store(out, core.convert(values * factor * core.load(gain), out.format))


class Tiles(Config):
    tile_rows: int = Field(4, ge=1, description="Tokens a work item")


def plan(problem, config, chip):
    w, size, tasks = problem.workload, config.tile_rows, []
    for start in range(0, w.rows, size):
        tensors = (problem.x, problem.out, problem.rstd)
        x, out, rstd = (tensor.at().rows(start, min(size, w.rows - start), tile=size) for tensor in tensors)
        tasks.append(Task(normalise, x=x, gain=problem.gain.at(), out=out, rstd=rstd, epsilon=w.epsilon))
    return Plan([Launch("rms-norm", Items.grid(tasks, 1, 1))])


RMS_NORM = Kernel("rms-norm", plan, Tiles, problem=RmsNorm, summary="RMSNorm", space={"tile_rows": [1, 2, 4, 8]})
