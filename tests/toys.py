"""A chip with round figures, and a way to time bare bodies on it. A cycle is a nanosecond."""

import perfsim
from hwspecs import Chip, load_chip
from kernels_ref import Items, Kernel, Launch, Plan, Tensor

TOY = {
    "name": "toy",
    "cores": 4,
    "clock": "1 GHz",
    "memories": {"sram": {"holds": "scratch", "capacity": "1 MiB"}},
    "units": {
        "matrix": {"kind": "matrix", "shape": [16, 16, 16], "rates": {"matmul": "1024 FLOP/cycle"}},
        "vector": {"kind": "vector", "rates": {"alu": "64 op/cycle", "exp": "16 op/cycle"}},
    },
    "port": {"bandwidth": "64 B/cycle"},
    "dram": {"capacity": "1 GiB", "bandwidth": "128 GB/s", "efficiency": 1, "latency": "100 ns"},
    "overheads": {"launch": "1 us", "next_launch": "0.5 us", "graph": "2 us", "host": "3 us"},
}
L2 = {"caches.l2": {"capacity": "64 KiB", "bandwidth": "4096 GB/s", "latency": "10 cycles", "protected": 1}}
# Four cores in a row behind one bank, so that all reads share the first link.
NOC = {
    "noc": {
        "size": [5, 1], "columns": [1, 2, 3, 4], "rows": [0], "banks": [[0, 0]], "reads": "+x+y", "writes": "-y-x",
        "link": "32 B/cycle", "multicast": "16 B/cycle", "packet": "8 KiB", "hop": "9 cycles", "message": "50 cycles",
    }
}  # fmt: skip

# A tile of 32 rows is 4,096 bytes: 64 cycles on a core's port, and 32 in DRAM.
DATA = Tensor("data", (1, 8, 4096, 32), "fp32")
TILE = DATA.at().rows(0, 32)


def toy(changes=None):
    return load_chip(Chip.parse(TOY), changes)


def launch(*tasks, heads=1, cores=None, **options):
    items = Items.grid(tasks, 1, heads)
    return Launch("toy", items if cores is None else items.on(cores), **options)


def play(*launches, chip=None, constants=None, **options):
    kernel = Kernel("toy", lambda problem, config, chip: Plan(launches))
    profile = perfsim.Profile.parse({"chips": {"toy": {"generations": {"toy": {"constants": constants or {}}}}}})
    return perfsim.simulate(kernel, toy(chip), profile=profile, **{"exact": True} | options)


def cycles(*launches, **options):
    """The time after the first launch's overhead."""
    return round(play(*launches, **options).time_us * 1000 - 1000, 6)
