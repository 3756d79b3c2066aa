"""The lengths of the requests in a serving step: read from a table, or drawn from a distribution."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from os import PathLike

import numpy as np
from numpy.random import Generator

from hwspecs.support.errors import InputError, shown
from hwspecs.support.files import FilePath
from kernels_ref.ir.formats import Array
from kernels_ref.problems.workload import MAX_LENGTH, parse_length
from perfsim._tools.tables import plain_number, read_sheet

# New tokens, and all keys with the new ones.
Request = tuple[int, int]
Requests = FilePath | Iterable[Request]

_COLUMNS = ("seq_q", "seq_kv")
_FORMS = "lognormal:MEDIAN:SIGMA, uniform:LEAST:MOST or fixed:LENGTH"
_MOST_SIGMA = 5


@dataclass(frozen=True)
class Source:
    """`sample` gives so many requests, as rows of (seq_q, seq_kv)."""

    sample: Callable[[Generator, int], Array]
    prefill_tokens: int

    def draw(self, random: Generator, batch: int) -> list[Request]:
        """One step's requests, decodes first. Prompts fill `prefill_tokens` in turn, and the first is under way."""
        requests, budget = [(q, kv) for q, kv in self.sample(random, batch).tolist()], self.prefill_tokens
        for place, (_, length) in enumerate(requests):
            if not budget:
                break
            done = 0 if place else int(random.integers(length))
            chunk = min(budget, length - done)
            requests[place], budget = (chunk, done + chunk), budget - chunk
        return sorted(requests, key=lambda request: request[0] > 1)


def source_of(requests: Requests | None, lengths: str | None, prefill_tokens: int | str) -> Source:
    if not 0 <= (budget := parse_length(prefill_tokens)) <= MAX_LENGTH:
        raise InputError(f"prefill_tokens is {budget:,}, but should be 0 to {MAX_LENGTH:,}.")
    if lengths is not None and requests is None:
        keys = _distribution(lengths)
        return Source(lambda random, n: np.stack([np.ones(n, int), keys(random, n)], axis=1), budget)
    if lengths is not None or requests is None:
        raise InputError(f"A step takes its lengths from one place: --requests FILE.csv, or --lengths {_FORMS}.")
    table = np.array(_read(requests) if isinstance(requests, str | PathLike) else _listed(requests))
    if budget and table[:, 0].max() > 1:
        raise InputError("The requests have prefills of their own, in seq_q. Leave --prefill-tokens out.")
    return Source(lambda random, n: table[random.integers(len(table), size=n)], budget)


def _distribution(text: str) -> Callable[[Generator, int], Array]:
    def length(given: str) -> int:
        if not 1 <= (found := parse_length(given)) <= MAX_LENGTH:
            raise InputError(f"a length of {found:,} is outside 1 to {MAX_LENGTH:,}")
        return found

    try:
        match [part.strip() for part in str(text).lower().split(":")]:
            case ["lognormal", middle, spread]:
                median, sigma = length(middle), float(spread)
                if not 0 <= sigma <= _MOST_SIGMA:
                    raise InputError(f"its sigma, that of the logarithm, should be 0 to {_MOST_SIGMA}")
                return lambda r, n: np.rint(median * r.lognormal(0, sigma, n)).clip(1, MAX_LENGTH).astype(int)
            case ["uniform", first, last]:
                least, most = sorted((length(first), length(last)))
                return lambda random, n: random.integers(least, most + 1, n)
            case ["fixed", only]:
                return _distribution(f"uniform:{only}:{only}")
        raise InputError("that is no distribution")
    except ValueError as error:
        raise InputError(f"lengths is {shown(text)}, but {str(error).rstrip('.')}. Write {_FORMS}.") from None


def _read(path: FilePath) -> list[Request]:
    sheet = read_sheet(path, _COLUMNS)
    if "seq_kv" not in sheet.columns:
        raise InputError(f"{path} has no column seq_kv. Add it: each request's keys, with its new tokens.")
    if not sheet.rows:
        raise InputError(f"{path} has a header, but no requests. Add a row for each.")
    mark, found = sheet.decimal_mark(_COLUMNS), []
    for row in sheet.rows:
        try:
            if row.fault:
                raise InputError(row.fault)
            # A cell here is never a list, so a comma in it is read as in any other number.
            cells = (row.cells.get("seq_q", "1"), row.cells["seq_kv"])
            found.append(_request(*(plain_number(cell, mark, sheet.delimiter, whole=False) for cell in cells)))
        except InputError as error:
            raise InputError(f"{path}, row {row.number}: {error}") from None
    return found


def _listed(requests: Iterable[Request]) -> list[Request]:
    try:
        if found := [_request(*own) for own in requests]:
            return found
    except TypeError:
        pass
    raise InputError(f"requests is {shown(requests)}, but should be a file, or one or more pairs (seq_q, seq_kv).")


def _request(seq_q: object, seq_kv: object) -> Request:
    for name, given in zip(_COLUMNS, (seq_q, seq_kv), strict=True):
        if given == "":
            raise InputError(f"{name} is empty. Fill it in, or delete the row.")
    queries, keys = parse_length(seq_q), parse_length(seq_kv)
    if not 1 <= queries <= keys <= MAX_LENGTH:
        raise InputError(
            f"seq_q is {queries:,} and seq_kv {keys:,}, but seq_q should be from 1 to seq_kv, which counts the new "
            f"tokens too and is at most {MAX_LENGTH:,}."
        )
    return queries, keys
