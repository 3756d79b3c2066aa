"""Evidence for the built-in claims that need more than a grid of simulations. Each probe yields its cases."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from hwspecs.support.errors import Refusal
from kernels_ref import evidence
from kernels_ref.interface import execute, load_kernel
from kernels_ref.ir.formats import Array
from kernels_ref.problems.problem import Arrays
from perfsim._pipeline import simulate
from perfsim._profiles.profile import ProfileLike
from perfsim._tools.claims.observed import Ground, Observed

Cases = Iterator[Observed]

_ROUNDINGS = ("rtne", "rtna", "rtz")
_PROMPTS = (4759, 7069, 26472)


def lane_strides(profile: ProfileLike) -> Cases:
    for array, strides in evidence.lane_strides(h_q=4, h_kv=2).items():
        yield from (Observed({"array": array}, {"stride": stride}) for stride in strides)


def fp32_errors(profile: ProfileLike) -> Cases:
    """The paper's own order of operations, against float64."""
    for keys in (4, 64, 1024):
        q, k, v = np.random.default_rng(0).standard_normal((3, 40, keys, 64), np.float32)
        weights = np.exp(np.einsum("hd,hnd->hn", q[:, 0], k, dtype=float) / 8)
        exact = np.einsum("hn,hnd->hd", weights / weights.sum(axis=1, keepdims=True), v)
        worst = np.abs(evidence.sequential_reference(q[:, 0], k, v) - exact).max()
        yield Observed({"seq_kv": keys}, {"max_abs_error": float(np.ceil(worst * 1e7) / 1e7)})


def openacc_exactness(profile: ProfileLike) -> Cases:
    for keys in (4, 1000, 4096):
        yield Observed({"seq_kv": keys}, {"differing": evidence.exactness(keys).differing})


def mla_forms(profile: ProfileLike) -> Cases:
    workload = {"batch": 3, "heads_q": 4, "shared_prefix": 100, "own_tokens": 30, "dtype": "fp64"}
    outputs = {
        form: execute("typhoon-mla", workload, config={"form": form}).output for form in ("naive", "absorb", "typhoon")
    }
    for form in ("absorb", "typhoon"):
        yield Observed({"form": form}, {"difference": float(np.abs(outputs[form] - outputs["naive"]).max())})


def typhoon_gains(profile: ProfileLike) -> Cases:
    for chip in ("ascend-910b", "h100"):
        gains, results = [], []
        for prefix in _PROMPTS:
            workload = {"batch": 256, "shared_prefix": prefix, "own_tokens": 312}
            times = [
                simulate("typhoon-mla", chip, workload, {"form": f}, profile=profile) for f in ("absorb", "typhoon")
            ]
            gains.append(times[0].time_us / times[1].time_us)
            results += times
        grounds, notes = tuple(map(Ground.of, results)), tuple(note for own in results for note in own.notes)
        for prefix, gain, shorter in zip(_PROMPTS[1:], gains[1:], gains, strict=False):
            labels = {"hardware": chip, "shared_prefix": prefix}
            yield Observed(labels, {"gain": gain, "shorter_gain": shorter}, grounds, notes)


def ulps_from_aiter(profile: ProfileLike) -> Cases:
    for rounding in _ROUNDINGS:
        ours, theirs = (own.astype(np.float64) for own in _both(rounding, None))
        for scale, size in (("row", np.abs(theirs).max(axis=-1, keepdims=True)), ("element", np.abs(theirs))):
            ulps = float((np.abs(ours - theirs) / 2 ** (np.floor(np.log2(np.maximum(size, 1e-30))) - 7)).max())
            # The worst element is whichever lies nearest zero, so only its order of magnitude means anything.
            yield Observed({"rounding": rounding, "scale": scale}, {"ulps": min(np.ceil(ulps), 100)})


def specials_against_aiter(profile: ProfileLike) -> Cases:
    inputs = execute("moonmath", {"heads_q": 2, "seq_q": 400, "seq_kv": 700}).inputs
    inputs["q"][0, 0, 3, 5], inputs["v"][0, 1, 9, 2], inputs["v"][0, 1, 650, 7] = np.nan, np.inf, -np.inf
    for rounding in _ROUNDINGS:
        ours, theirs = _both(rounding, inputs)
        special = ~np.isfinite(ours.astype(np.float32)) | ~np.isfinite(theirs.astype(np.float32))
        differing = np.count_nonzero(special & (ours.view(np.uint16) != theirs.view(np.uint16)))
        yield Observed({"rounding": rounding}, {"differing": int(differing) if special.any() else -1})


def repeats(profile: ProfileLike) -> Cases:
    """What differs between real runs is the order in which workgroups run, so the second run reverses it."""
    kernel = load_kernel("moonmath")

    def backwards(*given: Any) -> Any:
        plan = kernel.plan(*given)
        launches = [replace(own, items=own.items.take(np.arange(len(own.items))[::-1])) for own in plan.launches]
        return replace(plan, launches=launches)

    for split in (True, False):
        first, second = (
            execute(own, {"seq_q": 400, "seq_kv": 3200}, config={"tail_split": split})
            for own in (kernel, replace(kernel, plan=backwards))
        )
        differing = np.count_nonzero(first.output.view(np.uint16) != second.output.view(np.uint16))
        yield Observed({"tail_split": split}, {"differing": int(differing)})


def accepted_rounds(profile: ProfileLike) -> Cases:
    workload = {"heads_q": 8, "heads_kv": 1, "seq_kv": 16384}
    for cores in (32, 64, 65, 110):
        with suppress(Refusal):
            result = simulate("tt-decode", "blackhole-p100a", workload, {"max_cores_per_head": cores, "tile_kv": 128})
            yield Observed({"max_cores_per_head": cores}, {"rounds": result.reduction_rounds})


def _both(rounding: str, inputs: Arrays | None) -> list[Array]:
    workload = {"dtype": "bf16"} | ({} if inputs else {"heads_q": 2, "seq_q": 400, "seq_kv": 700})
    return [execute(k, workload, config={"rounding": rounding}, inputs=inputs).output for k in ("moonmath", "aiter-v3")]
