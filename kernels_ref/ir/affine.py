"""Whole numbers that differ from one work item to the next."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernels_ref.ir.formats import Array

Terms = tuple[tuple[int, int], ...]


@dataclass(frozen=True, slots=True)
class Affine:
    """A constant, plus multiples of a task's parameters and of an item's coordinates. Terms are (number, multiple)."""

    constant: int = 0
    parameters: Terms = ()
    coordinates: Terms = ()

    def __add__(self, other: "Affine") -> "Affine":
        return Affine(
            self.constant + other.constant, self.parameters + other.parameters, self.coordinates + other.coordinates
        )

    def at(self, parameters: Sequence[int], coordinates: Sequence[int] = ()) -> int:
        """The value for one item."""
        value = self.constant
        for number, multiple in self.parameters:
            value += parameters[number] * multiple
        for number, multiple in self.coordinates:
            value += coordinates[number] * multiple
        return value


def parameter(number: int, multiple: int = 1) -> Affine:
    return Affine(parameters=((number, multiple),))


def coordinate(number: int, multiple: int = 1) -> Affine:
    return Affine(coordinates=((number, multiple),))


def for_tasks(values: Sequence[Affine], parameters: Array) -> Array:
    """[tasks, values]: each value for each row of parameters, at coordinates of zero."""
    constants = np.array([value.constant for value in values], np.int64)
    return np.asarray(constants + parameters @ _matrix([value.parameters for value in values], parameters.shape[1]))


def slopes(values: Sequence[Affine], coordinates: int) -> Array:
    """[coordinates, values]: what one step of each coordinate adds to each value."""
    return _matrix([value.coordinates for value in values], coordinates)


def _matrix(columns: list[Terms], rows: int) -> Array:
    matrix = np.zeros((rows, len(columns)), np.int64)
    for column, terms in enumerate(columns):
        for number, multiple in terms:
            matrix[number, column] += multiple
    return matrix
