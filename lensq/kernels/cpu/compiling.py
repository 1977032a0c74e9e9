"""How the Numba kernels are compiled, once per machine, and run on the threads that torch uses."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy.typing as npt
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

Array = npt.NDArray[Any]
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
# Which thread this is, how many there are, and the address of the counter that they share.
ThreadContext = tuple[int, int, int]

# With OpenMP, Numba shares torch's pool. Two pools would spin against each other.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
_THREAD_CONTEXT = types.UniTuple(types.int64, 3)
_I64, _ADDRESS = ir.IntType(64), cgutils.voidptr_t

# A function for kernels to call. It cannot allocate, and so counts no references.
helper: Decorator = numba.njit(_nrt=False, no_cpython_wrapper=True, **_OPTIONS)
# One that is copied into its caller, so that it can take a number of lanes.
inlined: Decorator = numba.njit(inline="always")


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Its caller passes a number of threads first; each thread gets a `ThreadContext` there."""
    body = helper(function)

    def launch(threads: int, *arguments: Any) -> None:
        _on_threads(body, threads, arguments)

    launch.__qualname__ = f"{function.__module__}.{function.__name__}"  # names its machine code
    return serial(launch, filed_under=function)


def serial(function: Callable[..., Any], filed_under: Any = None) -> Callable[..., Any]:
    """A function to call from Python. Its machine code is kept on disk."""
    compiled = numba.njit(function, nogil=True, **_OPTIONS)
    compiled._cache = _Cache(filed_under or function)
    return compiled  # type: ignore[no-any-return]


@helper
def share(thread: ThreadContext, count: int) -> range:
    """This thread's part of `count` items, for work that is short and even."""
    return range(thread[0] * count // thread[1], (thread[0] + 1) * count // thread[1])


@intrinsic
def claim(_: Any, thread: Any) -> Any:
    """The next item that no thread has had. Each starts on the item of its own number.

    A thread that another process slows down then simply takes fewer.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = builder.inttoptr(builder.extract_value(arguments[0], 2), _I64.as_pointer())
        return builder.atomic_rmw("add", counter, _I64(1), "monotonic")

    return types.int64(thread), emit


class _Cache(FunctionCache):
    """Numba watches only a function's own file, but a kernel holds code from the others too."""

    _files = sorted(Path(__file__).parents[1].rglob("*.py"))
    _sources = hashlib.sha256(b"".join(x.read_bytes() for x in _files if x.parent.name != "triton"))

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return signature, codegen.magic_tuple(), self._sources.hexdigest()


@intrinsic
def _on_threads(typing: Any, body: Any, threads: Any, arguments: Any) -> Any:
    """Numba's thread pool with no `prange`, which compiles slowly and deals out work in advance."""
    called = body.get_call_type(typing, (_THREAD_CONTEXT, *arguments), {})
    compiled = body.dispatcher.overloads[called.args]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        context.add_linking_libs([compiled.library])
        _, count, given = values
        counter = builder.ptrtoint(cgutils.alloca_once_value(builder, count), _I64)
        shared = cgutils.make_anonymous_struct(builder, [count, counter, given])
        shared = cgutils.alloca_once_value(builder, shared)

        # The pool calls this as a ufunc's loop over one array, which starts at 0 in steps of 1.
        loop = ir.FunctionType(ir.VoidType(), [_I64.as_pointer()] * 3 + [shared.type])
        entry = ir.Function(builder.module, loop, f"{builder.function.name}.entry")
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        *thread, own = cgutils.unpack_tuple(inner, inner.load(entry.args[3]), 3)
        thread = cgutils.pack_array(inner, [inner.load(entry.args[0]), *thread])
        own = cgutils.unpack_tuple(inner, own, len(arguments))
        context.call_internal_no_propagate(inner, compiled.fndesc, called, [thread, *own])
        inner.ret_void()

        array = [cgutils.alloca_once_value(builder, x) for x in (_I64(0), count, _I64(1))]
        pointers = [builder.bitcast(x, _ADDRESS) for x in (entry, *array, shared)]
        passed = [*pointers, _I64(0), _I64(1), builder.trunc(count, cgutils.int32_t)]
        kind = ir.FunctionType(ir.VoidType(), [x.type for x in passed])
        pool = cgutils.get_or_insert_function(builder.module, kind, "numba_parallel_for")
        with builder.if_else(builder.icmp_signed("==", count, _I64(1))) as (alone, together):
            with alone:
                builder.call(entry, [*array, shared])
            with together:
                builder.call(pool, passed)

    return types.void(body, types.int64, arguments), emit
