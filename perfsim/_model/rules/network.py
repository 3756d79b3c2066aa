"""The NoC. Each link serves transfers in the order that they were asked for, and the busiest sets the time."""

import math

from perfsim._model.rules.records import rule
from perfsim._model.rules.state import Core, Grid, Machine
from perfsim._model.rules.waiting import reserve

READS, WRITES = range(2)


@rule
def link_number(width: int, height: int, network: int, axis: int, x: int, y: int) -> int:
    """The link that leaves a router along an axis."""
    return ((2 * network + axis) * height + y) * width + x


@rule
def cross(m: Machine, first: int, end: int, now: float, size: float, pages: int) -> float:
    """When interleaved pages have crossed some hops between a core and the banks. Each has a header flit."""
    done, wire = now, size + pages * m.network.grid[0].link
    for n in range(first, end):
        hop = m.network.hops[n]
        done = max(done, reserve(m.pipes[hop.link], now, wire * hop.cycles))
    return done


@rule
def route(m: Machine, sender: int, target: Core, now: float, size: float) -> float:
    """When the present message has crossed to a core. A multicast takes a link only once."""
    grid, done = m.network.grid[0], now
    cycles = (size + grid.link * math.ceil(size / grid.packet)) / grid.link
    x, y = m.cores[sender].x, m.cores[sender].y
    while x != target.x or y != target.y:
        axis = 1 if x == target.x else 0 if y == target.y else grid.first_axis
        link = link_number(grid.width, grid.height, WRITES, axis, x, y)
        wire, pipe = m.network.wires[link], m.pipes[link]
        if wire.message != grid.messages:
            contended = pipe.free > now and wire.sender != sender
            done = max(done, reserve(pipe, now, cycles / (grid.contended_efficiency if contended else 1.0)))
            wire.message, wire.sender = grid.messages, sender
        if axis:
            y = (y + grid.y_step) % grid.height
        else:
            x = (x + grid.x_step) % grid.width
    return done


@rule
def delay(grid: Grid, source: Core, target: Core) -> float:
    """From when a message has left to when it is seen. Links are one-way, so going back is nearly a lap."""
    hops = (target.x - source.x) * grid.x_step % grid.width + (target.y - source.y) * grid.y_step % grid.height
    return grid.message + grid.hop * hops
