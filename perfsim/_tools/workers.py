"""Spreading work over local processes."""

import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from hwspecs.support.errors import InputError

Job = TypeVar("Job")
Answer = TypeVar("Answer")

MAX_JOBS = 512
# Starting workers takes about a second, so a short task is over sooner without them.
_WORTH_WORKERS_S = 2.0
_TRIAL_S = 0.2
_BATCH_S = 0.1


def job_count(jobs: int | None) -> int:
    """`jobs`, or by default all the cores that this process may use."""
    if jobs is None:
        import loky

        return int(loky.cpu_count())
    if not 1 <= jobs <= MAX_JOBS:
        raise InputError(f"jobs is {jobs}, but should be 1 to {MAX_JOBS}. Leave it out to use every core.")
    return jobs


@contextmanager
def pool(workers: int, set_up: Callable[[], None] | None = None) -> Iterator[Any]:
    """An executor whose workers end with it, on an error or an interrupt too.

    loky replaces a worker that has grown large, so whatever one must keep comes from `set_up`, which each runs first.
    """
    import loky

    # It takes that for a leak, but one large call is enough, and no work is lost.
    warnings.filterwarnings("ignore", "A worker was restarted", module="loky")
    single_threaded = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    executor = loky.ProcessPoolExecutor(
        workers, initializer=_start, initargs=(os.getpid(), set_up), env=single_threaded
    )
    # Workers inherit that it is ignored, so Ctrl-C cannot reach one that is still starting.
    with _interrupts_held():
        executor.submit(int)
    try:
        yield executor
    except BrokenExecutor:
        raise InputError("A worker process died, perhaps out of memory. Run it again with fewer jobs.") from None
    finally:
        executor.shutdown(wait=True, kill_workers=True)


def each(work: Callable[[Job], Answer], tasks: Sequence[Job], jobs: int | None = None) -> Iterator[tuple[int, Answer]]:
    """Yield each task's index and answer as it finishes."""
    workers, done, spent = job_count(jobs), 0, 0.0
    while done < len(tasks):
        left = len(tasks) - done
        if workers > 1 and left > 1 and (jobs or (spent > _TRIAL_S and spent / done * left > _WORTH_WORKERS_S)):
            break
        start = time.perf_counter()
        answer = work(tasks[done])
        spent += time.perf_counter() - start
        yield done, answer
        done += 1
    else:
        return

    workers, size = min(workers, len(tasks) - done), 1
    with pool(workers) as executor:
        running: dict[Future[tuple[list[Answer], float]], int] = {}
        while running or done < len(tasks):
            while done < len(tasks) and len(running) < 2 * workers:
                batch = tasks[done : done + max(1, min(size, (len(tasks) - done) // (4 * workers)))]
                running[executor.submit(_batch, work, batch)] = done
                done += len(batch)
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                answers, seconds = future.result()
                size = min(2 * size, int(_BATCH_S * len(answers) / max(seconds, 1e-6)) + 1)
                yield from enumerate(answers, running.pop(future))


def _batch(work: Callable[[Job], Answer], tasks: Sequence[Job]) -> tuple[list[Answer], float]:
    start = time.perf_counter()
    return [work(task) for task in tasks], time.perf_counter() - start


@contextmanager
def _interrupts_held() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _start(parent: int, set_up: Callable[[], None] | None) -> None:
    _obey(parent)
    if set_up:
        set_up()


def _obey(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.3)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
