"""What a chip is: frozen Pydantic models, and one TOML file for each built-in chip."""

from hwspecs._catalog import chip_names, chip_schema, load_chip, save_chip
from hwspecs._schema.chip import Chip
from hwspecs.support.errors import InputError, Refusal

__all__ = ["Chip", "InputError", "Refusal", "chip_names", "chip_schema", "load_chip", "save_chip"]
