"""Decode attention in the Mathematics of Arrays: the operators, the normal form, and a cache to decode over."""

from kernels_ref._api.moa_steps import KVCache, Step, decode_steps
from kernels_ref._kernels.moa.dnf import decode_dnf
from kernels_ref._kernels.moa.openacc import decode_openacc
from kernels_ref._kernels.moa.operators import concatenate, gamma, psi, rho

__all__ = ["KVCache", "Step", "concatenate", "decode_dnf", "decode_openacc", "decode_steps", "gamma", "psi", "rho"]
