"""Triton's autotuner and benchmarks, on predicted times. What they choose lasts no longer than the capture."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import triton.testing
from triton.runtime.autotuner import Autotuner

from kernels_ref._frontends.triton.host.cuda import replaced

# It takes a config, and what its call is to be made in.
Trying = Callable[[Any], AbstractContextManager[None]]


@contextmanager
def tuning(clock: Callable[[], float], trying: Trying) -> Iterator[None]:
    run, bench, seen = Autotuner.run, Autotuner._bench, set()

    def do_bench(
        call: Callable[[], object], *sizes: Any, quantiles: Sequence[float] | None = None, **options: Any
    ) -> Any:
        """One call, in milliseconds. One that launches no Triton kernel has no prediction."""
        start = clock()
        call()
        time = 1e3 * (clock() - start) or math.nan
        if quantiles and len(quantiles) > 1:
            return [time] * len(quantiles)
        return [time] if options.get("return_mode") == "all" else time

    def own_run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if tuner not in seen:  # its choices are by shape alone, and may be kept on disk
            seen.add(tuner)
            undo.enter_context(_shadowed(tuner, cache={}, cache_results=False))
        return run(tuner, *args, **kwargs)

    def own_bench(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        def measure(call: Callable[[], object], **_: object) -> list[float]:
            with trying(config):
                return [do_bench(call)] * 3

        with _shadowed(tuner, do_bench=measure):
            return bench(tuner, *args, config=config, **kwargs)

    with ExitStack() as undo:
        undo.enter_context(replaced(Autotuner, run=own_run, _bench=own_bench))
        undo.enter_context(replaced(triton.testing, do_bench=do_bench, do_bench_cudagraph=do_bench))
        yield


@contextmanager
def _shadowed(owner: object, **attributes: object) -> Iterator[None]:
    """Like `replaced`, but it does not read them first, which would fix a cached property for good."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)
