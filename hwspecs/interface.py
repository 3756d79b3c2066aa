"""What the other two packages may know of chips, beside `hwspecs.support`. Users are promised `hwspecs` itself."""

from hwspecs._catalog import (
    ChipLike,
    chip_data,
    chip_names,
    chip_schema,
    figures,
    lineage,
    load_chip,
    save_chip,
    saved_chip,
)
from hwspecs._schema.chip import Cache, Chip, Rate, Triton
from hwspecs._schema.noc import Link, Network, Noc, Position

__all__ = [
    "Cache",
    "Chip",
    "ChipLike",
    "Link",
    "Network",
    "Noc",
    "Position",
    "Rate",
    "Triton",
    "chip_data",
    "chip_names",
    "chip_schema",
    "figures",
    "lineage",
    "load_chip",
    "save_chip",
    "saved_chip",
]
