"""Array idioms for lists of uneven lengths, which are held end to end."""

import numpy as np

from kernels_ref.ir import Array


def edges_of(lengths: Array) -> Array:
    """Where each list begins, and then where the last one ends."""
    edges = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=edges[1:])
    return edges


def spread(lengths: Array) -> tuple[Array, Array]:
    """For each entry: the number of its list, and its place there."""
    edges = edges_of(lengths)
    return np.repeat(np.arange(len(lengths)), lengths), np.arange(edges[-1]) - np.repeat(edges[:-1], lengths)


def select(edges: Array, chosen: Array) -> tuple[Array, Array]:
    """For each entry of some lists: the number of its list among those, and where it is held."""
    owner, place = spread(edges[chosen + 1] - edges[chosen])
    return owner, edges[chosen][owner] + place


def sums(values: Array, edges: Array) -> Array:
    """The sum of each list."""
    return np.diff(np.append(np.zeros(1, values.dtype), np.cumsum(values))[edges])


def factorize(*columns: Array) -> tuple[Array, Array]:
    """A number for each row, the same for equal ones; and for each number, a row that has it."""
    numbers, count = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        low, high = (int(column.min()), int(column.max())) if len(column) else (0, 0)
        if high - low > 4 * len(column):
            distinct, column = np.unique(column, return_inverse=True)
            low, high = 0, len(distinct) - 1
        if high > low:
            numbers, count = _renumbered(
                numbers * (high - low + 1) + (column - np.int64(low)), count * (high - low + 1)
            )
    rows = np.zeros(min(count, len(numbers)), np.int64)
    rows[numbers[::-1]] = np.arange(len(numbers))[::-1]
    return numbers, rows


def _renumbered(keys: Array, limit: int) -> tuple[Array, int]:
    """Keys under a limit, without the gaps between them. Ticking off a short range is far quicker than a sort."""
    if limit > 8 * len(keys):
        distinct, numbers = np.unique(keys, return_inverse=True)
        return numbers, len(distinct)
    seen = np.zeros(limit, bool)
    seen[keys] = True
    ranks = np.cumsum(seen)
    return ranks[keys] - 1, int(ranks[-1])


def union(owner: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """Each owner's ranges in order, with those that meet joined. Owners and ranges are not negative."""
    if not len(low):
        return owner, low, high
    lift = owner * (high.max() + 1)
    order = np.argsort(lift + low, kind="stable")
    lift, low = lift[order], low[order]
    reach = np.maximum.accumulate(lift + high[order])
    first = np.flatnonzero(np.append(True, (lift + low)[1:] > reach[:-1]))
    return owner[order[first]], low[first], reach[np.append(first[1:], len(low)) - 1] - lift[first]
