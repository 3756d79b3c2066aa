"""What has to hold on any chip: seeded random chips, made from the built-in ones, and random shapes."""

import random

import pytest

from hwspecs import chip_names, load_chip, save_chip
from hwspecs._catalog import figures
from perfsim import simulate

SEEDS = [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 72))]
# Items that finish sooner meet in another order at shared pipes, which can cost a little.
TOLERANCE, SLACK_US = 0.02, 0.5


def scaled(chip, factors):
    """With each figure whose path holds a key of `factors` multiplied."""
    changes = {}
    for path, value in figures(chip).items():
        for part, factor in factors.items():
            if part in path:
                number, unit = value.split()
                changes[path] = f"{float(number) * factor} {unit}"
    return load_chip(chip, changes)


def draw(seed):
    rng = random.Random(seed)
    base = load_chip(chip_names()[seed % len(chip_names())])
    parts = ("dram.bandwidth", "rates.matmul", "rates.exp", "overheads.launch", "l2.capacity")
    chip = scaled(base, {part: 2 ** rng.uniform(-1.5, 1.5) for part in parts})
    chip = load_chip(chip, {"cores": rng.randint(max(base.dispatch_domains, base.cores // 4), base.cores)})
    heads_kv, queries = rng.choice([1, 2, 8]), rng.choice([1, 1, rng.randint(2, 700)])
    workload = {"batch": rng.randint(1, 3 if queries > 1 else 12), "heads_kv": heads_kv, "seq_q": queries}
    workload |= {"heads_q": heads_kv * rng.choice([1, 4]), "seq_kv": queries + rng.randint(0, 3000)}
    workload |= {"head_dim": rng.choice([64, 128]), "causal": rng.random() < 0.5}
    return chip, workload | rng.choice([{}, {}, {"window": 300}, {"page_size": 16}, {"kv_dtype": "fp8"}])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_better_chip_is_not_slower_and_no_cold_time_is_under_the_floor(seed):
    chip, workload = draw(seed)
    usual = simulate("flash", chip, workload)
    assert usual.time_us >= usual.floor_us and not [note for note in usual.notes if note.startswith("Warning")]
    for part in ("dram.bandwidth", "rates.matmul", "rates.exp", "l2.bandwidth", "l2.capacity", "noc.link"):
        if (better := scaled(chip, {part: random.Random(seed).uniform(1.1, 4)})) != chip:
            result = simulate("flash", better, workload)
            assert result.floor_us <= result.time_us <= usual.time_us * (1 + TOLERANCE) + SLACK_US, part


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_chip_saved_under_another_name_gives_the_same_time(seed, tmp_path):
    chip, workload = draw(seed)
    save_chip(chip.model_copy(update={"name": "mine"}), path := tmp_path / "mine.json")
    assert simulate("flash", path, workload).time_us == pytest.approx(simulate("flash", chip, workload).time_us)
