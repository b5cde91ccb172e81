"""How kernels are compiled and cached.

A `kernel` is called from Python, an `operation` from a tape, and a `helper` from either. A `routine` is
generated LLVM IR that they reach through its address, so that one kernel serves every encoding.
"""

import inspect
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, cast

import numba
import numpy as np
import xxhash
from llvmlite import binding, ir
from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.typing import NDArray

from coli.compute.cpu.stale import tidy_numba_cache
from coli.utils.source_code import source_digest

P = ParamSpec("P")
R = TypeVar("R")

# A kernel's annotations are its one compiled signature.
Bytes = Annotated[NDArray[np.uint8], types.uint8[::1]]
ByteRows = Annotated[NDArray[np.uint8], types.uint8[:, ::1]]
Ints = Annotated[NDArray[np.int64], types.int64[::1]]
IntRows = Annotated[NDArray[np.int64], types.int64[:, ::1]]
Floats = Annotated[NDArray[np.float32], types.float32[::1]]
Rows = Annotated[NDArray[np.float32], types.float32[:, ::1]]
Vectors = Annotated[NDArray[np.float32], types.float32[:, :, ::1]]  # several for each row
Float32 = Annotated[float, types.float32]

TARGET: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()  # triple, CPU, features
VERSION = source_digest("compute")
REVISION = f"{VERSION}_{xxhash.xxh32_hexdigest(repr(TARGET).encode())}"

# Without Numba's runtime there are no reference counts for threads to fight over, and no allocation.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


class _Cache(FunctionCache):
    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Numba would first import all that it can compile, and SciPy, which takes longer than the rest."""
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)

    def save_overload(self, signature: Any, result: Any) -> None:
        """Numba would keep the IR too, and parse it at each load. Nothing links to it, so names will do."""
        module = result.library._get_module_for_linking()
        defined = [each for each in (*module.functions, *module.global_variables) if not each.is_declaration]
        stubs = "".join(f'@"{each.name}" = global i8 0\n' for each in defined if each.name)
        result.library._shared_module = binding.parse_assembly(stubs)
        super().save_overload(signature, result)


@cache
def _tidy_once(folder: str) -> None:
    tidy_numba_cache(Path(folder), VERSION)


def _compile(name: str, function: Callable[..., Any], make: Callable[[], Any], *signature: Any) -> Any:
    """`make` gives Numba's object for the function, not compiled yet."""
    # Numba's cache is named after the function and misses edits to other files, so the name covers them.
    function.__qualname__ = f"{name}_{REVISION}"
    try:
        compiled = make()
        compiled._cache = _Cache(function)
        _tidy_once(compiled._cache.cache_path)
        compiled.compile(*signature)
    except (OSError, RuntimeError):  # nowhere to keep the code, or no room: that costs only time
        compiled = make()
        compiled.compile(*signature)
    return compiled


class Kernel(Generic[P, R]):
    """A function that is compiled, or loaded from disk, on its first call. It releases the GIL."""

    def __init__(self, function: Callable[P, R]) -> None:
        self._function = function

    @cached_property
    def run(self) -> Callable[P, R]:
        parameters = inspect.signature(self._function).parameters.values()
        signature = tuple(
            types.int64 if p.annotation is int else p.annotation.__metadata__[0] for p in parameters
        )
        make = partial(numba.njit, self._function, nogil=True, no_cfunc_wrapper=True, **_OPTIONS)
        compiled = _compile(self._function.__name__, self._function, make, signature)
        compiled.disable_compile()
        return compiled


def kernel(function: Callable[P, R]) -> Kernel[P, R]:
    return Kernel(function)


def helper(function: Callable[P, R]) -> Callable[P, R]:
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Callable[P, R], numba.njit(**options, **_OPTIONS)(function))


def view_helper(function: Callable[P, R]) -> Callable[P, R]:
    """One that returns an array, which without Numba's runtime only an inlined function may."""
    return cast(Callable[P, R], numba.njit(inline="always", **_OPTIONS)(function))


ROUTINE_ARITY = 8
_emitters: dict[str, Callable[..., None]] = {}
_c_functions: dict[str, Any] = {}


def c_function(function: Callable[..., int | None], name: str, returns: bool = False) -> Any:
    """Compile a function of integers, for kernels to call by its `address`. `name` identifies it."""
    if name not in _c_functions:
        signature = (types.int64,) * function.__code__.co_argcount, types.int64 if returns else types.void
        _c_functions[name] = _compile(name, function, partial(CFunc, function, signature, {}, dict(_OPTIONS)))
    return _c_functions[name]


@intrinsic(prefer_literal=True)
def _emit(_typing: Any, name: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> Any:
        emit = _emitters[name.literal_value]
        wanted = len(inspect.signature(emit).parameters) - 1
        emit(builder, *(builder.extract_value(values[1], index) for index in range(wanted)))
        return context.get_dummy_value()

    return types.void(name, arguments), generate


def routine(identity: str, emit: Callable[..., None]) -> Any:
    """Compile what `emit(builder, *integers)` writes into a C function. `identity` names it in the cache."""
    name = xxhash.xxh3_64_hexdigest(identity.encode())

    # It closes over a string alone: a function that closes over an intrinsic never hits the cache.
    def body(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int) -> None:
        _emit(name, (a, b, c, d, e, f, g, h))

    _emitters[name] = emit
    return c_function(body, f"routine_{name}")
