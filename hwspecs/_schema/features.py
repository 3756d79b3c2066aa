"""The features of a chip whose file does not list them, as no file of version 0.1 does."""

from hwspecs._schema.chip import Chip, Feature

_WARPGROUP_ROWS = 64


def implied_features(chip: Chip) -> set[Feature]:
    m, n, k = chip.rate("matmul", "bf16").shape
    signs: dict[Feature, bool] = {
        "warps": chip.resident > 1,
        "warpgroups": m == _WARPGROUP_ROWS,
        "outer-products": k < min(m, n),
        "circular-buffers": chip.noc is not None,
    }
    return {feature for feature, shown in signs.items() if shown}


def with_features(chip: Chip, base: Chip | None = None) -> Chip:
    """A chip with the features that its figures imply. One made from `base` keeps those that it did not change."""
    now, before = implied_features(chip), implied_features(base) if base else set()
    features = set(base.features if base else ()) - (before - now) | (now - before)
    return chip.model_copy(update={"features": tuple(sorted(features))})
