"""Spreading work over an existing Dask cluster."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

from hwspecs.support.errors import InputError
from perfsim._tools.workers import Answer, Job

_CONNECT_S = 10
_WORKERS_S = 60
_BATCHES = 400


def each(
    work: Callable[[Job], Answer], tasks: Sequence[Job], scheduler: str
) -> Generator[tuple[int, Answer], None, None]:
    """Yield each task's index and answer as it finishes. Dask reruns the tasks of a worker that dies."""
    try:
        import distributed
    except ImportError:
        raise InputError("A scheduler needs an extra: pip install 'perfsim[dask]'. Or leave it out.") from None
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {scheduler} ({error}). Check the address, such as "
            "tcp://HOST:8786, or leave it out to use local cores."
        ) from None
    with client:
        size = min(32, len(tasks) // _BATCHES + 1)
        try:
            client.wait_for_workers(1, timeout=_WORKERS_S)
            starts: dict[Any, int] = {
                client.submit(_batch, work, _Sealed(tasks[start : start + size]), pure=False): start
                for start in range(0, len(tasks), size)
            }
            for future in distributed.as_completed(list(starts), loop=client.loop):
                yield from enumerate(future.result(), starts.pop(future))
        except (OSError, ImportError, distributed.KilledWorker, distributed.CancelledError) as error:
            raise InputError(
                f"The cluster at {scheduler} could not finish ({type(error).__name__}: {error}). Check that it has "
                "workers with this perfsim installed, then run the sweep again to resume it."
            ) from None


class _Sealed:
    """Keeps Dask from looking inside tasks for futures and graph keys."""

    def __init__(self, tasks: Sequence[Any]) -> None:
        self.tasks = tasks


def _batch(work: Callable[[Job], Answer], sealed: _Sealed) -> list[Answer]:
    return [work(task) for task in sealed.tasks]
