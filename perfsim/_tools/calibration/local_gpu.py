"""What a local GPU is: which built-in chip, if any, and whose attention PyTorch runs on it."""

import re
from typing import Any

from hwspecs.interface import Chip, chip_names, load_chip
from hwspecs.support.units import format_bytes

# Forms of a card that share a chip's name, and at times its cores and memory, but not its clock or bandwidth.
_FORMS = {"pcie": "PCIe", "nvl": "NVL", "mig": "MIG"}
# A driver keeps part of the memory, and ECC may take a sixteenth.
_MEMORY_TOLERANCE = 0.1
# Above this version, a plain call on these compute capabilities tries cuDNN before the flash back end.
_CUDNN_FIRST_ABOVE, _CUDNN_FIRST_ON = 91500, (9, 10)


class LocalGpu:
    """A device that PyTorch calls `cuda`, which ROCm builds do too."""

    def __init__(self, torch: Any, device: str) -> None:
        self._torch, self.device, self.card = torch, device, torch.cuda.get_device_properties(device)
        self._rocm, self._words = bool(torch.version.hip), _words(self.card.name)

    @property
    def is_nvidia(self) -> bool:
        return not self._rocm

    @property
    def kernel(self) -> str:
        """The built-in kernel that stands for PyTorch's flash back end."""
        return "flash" if self._rocm else "fa2"

    def kernel_notes(self) -> list[str]:
        if self._rocm:
            return ["On ROCm, PyTorch's flash back end is AOTriton's kernel, which no built-in kernel follows."]
        if self.card.major in _CUDNN_FIRST_ON and (self._torch.backends.cudnn.version() or 0) > _CUDNN_FIRST_ABOVE:
            return ["The flash back end was forced. A plain call on this GPU tries cuDNN first, so its time differs."]
        return []

    def nearest_chip(self) -> Chip:
        """The built-in chip in its name; or else the first of its vendor's with the closest architecture."""
        family = "gfx" if self._rocm else "sm"
        chips = [
            chip for chip in map(load_chip, chip_names()) if re.fullmatch(rf"{family}\d+", chip.architecture or "")
        ]

        def distance(chip: Chip) -> tuple[bool, int, int, bool]:
            major, minor = divmod(int(str(chip.architecture).removeprefix(family)), 10)
            gaps = abs(major - self.card.major), abs(minor - self.card.minor)
            return not _words(chip.name) <= self._words, *gaps, chip.sibling is not None

        return min(chips, key=distance)

    def is_a(self, chip: Chip) -> bool:
        return _words(chip.name) <= self._words and not self.differences(chip)

    def differences(self, chip: Chip) -> list[str]:
        """How the card differs from a chip, as clauses."""
        card, found = self.card, []
        if card.multi_processor_count != chip.cores:
            found.append(f"it has {card.multi_processor_count} cores, not {chip.cores}")
        if abs(card.total_memory / chip.dram.capacity - 1) > _MEMORY_TOLERANCE:
            found.append(f"it has {format_bytes(card.total_memory)} of memory, not {format_bytes(chip.dram.capacity)}")
        forms = self._words - _words(f"{chip.name} {chip.description}")
        return found + [f"it is the {shown} form" for word, shown in _FORMS.items() if word in forms]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))
