"""How the Numba kernels are compiled: once per machine, onto the threads that torch uses."""

from collections.abc import Callable
from typing import Any

import numba
import numpy.typing as npt

Array = npt.NDArray[Any]
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# With OpenMP, Numba shares torch's pool. Two pools would spin against each other.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

# Of Numba's automatic parallelism only `prange` is wanted; the rest costs compile time.
_ONLY_PRANGE = dict.fromkeys(
    ["comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"], False
)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function to call from Python, whose `prange` loops run in parallel."""
    compiler = numba.njit(parallel=dict(_ONLY_PRANGE), cache=True, nogil=True, error_model="numpy")
    return compiler(function)  # type: ignore[no-any-return]


# A function for kernels to call. It cannot allocate, and so counts no references.
helper: Decorator = numba.njit(error_model="numpy", _nrt=False, no_cpython_wrapper=True)
