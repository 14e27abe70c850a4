"""The density by PyTensor and Numba, for any graph. That takes seconds, so the code is kept on disk."""

from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import batched
from types import ModuleType
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError

from bayespe.compile import cache
from bayespe.compile.structure import Structure, separate
from bayespe.compile.unconstrained import Unconstrained
from bayespe.errors import ModelError
from bayespe.graph.fallback import PYTENSOR_LOCK
from bayespe.numbers import Array

# u = centre + frame @ z. Several points may lie end to end. Codes above zero are divergences to nutpie.
_SOURCE = """
def density(length, z, slope, value, address):
    table = carray(address, {size}, np.int64)
    dim, dense = table[0], table[1]
    centre, frame = carray(pointer(table[2]), dim, np.float64), carray(pointer(table[3]), dim * dim, np.float64)
    u, g = np.empty(dim), np.empty(dim)
    base, code = np.int64(u.ctypes.data), 0
    arguments = {arguments}
    for point in range(np.int64(length) // dim):
        first = point * dim
        for i in range(dim):
            u[i] = centre[i]
            if dense:
                for j in range(i + 1):
                    u[i] += frame[i * dim + j] * z[first + j]
            else:
                u[i] += frame[i] * z[first + i]
            slope[first + i] = 0.0
        try:
            results = graph.function(*arguments)
        except Exception:
            value[point], code = np.nan, 1
            continue
        check = value[point] = results[0].item()
        k = 0
{gather}
        for i in range(dim):
            check += g[i] + 0.0 * u[i]
            if dense:
                for j in range(i + 1):
                    slope[first + j] += frame[i * dim + j] * g[i]
            else:
                slope[first + i] = frame[i] * g[i]
        if k != dim or not abs(check) < np.inf:
            code = 2
    return code


def expand(dim, count, z, out, address):
    return 0
"""
_GATHER = """\
        for entry in {}:
            g[k] = entry
            k += 1"""
_HEADER = 4


class NoGradient(ModelError):
    """The density has an operation whose gradient PyTensor does not know."""


class _Graph(ModuleType):
    """Numba asks for ``function`` only if it has nothing on disk, and so PyTensor runs only then."""

    def __init__(self, structure: Structure) -> None:
        super().__init__("graph")
        self.structure, self.asked = structure, False

    @cached_property
    def function(self) -> Any:
        from pytensor.link.numba.dispatch.basic import numba_njit

        self.asked = True
        inputs, (logps, jacobians) = self.structure.build()
        share = pytensor.scalar.float64()
        value = pt.add(0.0, *(x.sum() for x in logps), *(pt.as_tensor(share) * x.sum() for x in jacobians)).astype(
            "float64"
        )
        try:
            slopes = pytensor.grad(value, inputs[: self.structure.free], disconnected_inputs="ignore")
        except (NullTypeGradError, NotImplementedError) as error:
            raise NoGradient(
                f"NUTS needs the gradient of the log density, which PyTensor cannot derive: {error}"
            ) from None
        mode = pytensor.compile.get_mode("NUMBA").including(
            "local_remove_all_assert"
        )  # The evaluator has checked the shapes.
        function = pytensor.function([*inputs, share], [value, *slopes], mode=mode, on_unused_input="ignore")
        return numba_njit(function.vm.jit_fn.py_func)  # Without the wrappers for calls from Python.


def _source(structure: Structure) -> str:
    """The table holds the header, then for each input its address and shape; a free variable's is an offset in u."""
    arguments, place = [], _HEADER
    inputs = [(step.dtype, step.single) for step in structure.steps if step.kind == "Input"]
    for number, (dtype, single) in enumerate([*inputs, ("float64", ())]):
        ndim, scalar = len(single), all(single) and number >= structure.free
        shape = "".join(f"table[{place + 1 + axis}], " for axis in range(ndim))
        base = "base + " if number < structure.free else ""
        arguments.append(
            f"carray(pointer({base}table[{place}]), ({'1,' if scalar else shape}), "
            f"np.{dtype.replace('bool', 'bool_')}){'[0]' * scalar}"
        )
        place += 1 + ndim
    # Numba's .flat skips the element of some arrays that have no axes.
    slopes = [
        f"results[{1 + i}].flat" if inputs[i][1] else f"(results[{1 + i}].item(),)" for i in range(structure.free)
    ]
    gather = "\n".join(map(_GATHER.format, slopes))
    tuples = " + ".join(f"({', '.join(part)},)" for part in batched(arguments, 20))  # Numba fails on longer ones.
    return _SOURCE.format(size=place, arguments=tuples, gather=gather)


@lru_cache(maxsize=64)
def _compile(structure: Structure) -> tuple[Any, Any]:
    import numba
    import pytensor.link.numba.dispatch  # noqa: F401  It registers what the cached code may refer to.
    from nutpie.compile_pymc import address_as_void_pointer

    from bayespe.compile.sealed import SealedCompiler

    source, description, path = _source(structure), structure.text(), None
    if description is not None:
        with suppress(OSError):  # Without a writable cache, it is compiled afresh.
            path = cache.source_file(description, source)
    graph = _Graph(structure)
    names = {"__name__": __name__, "np": np, "carray": numba.carray, "pointer": address_as_void_pointer, "graph": graph}
    exec(compile(source, str(path or "<density>"), "exec"), names)
    doubles, size, void = numba.types.CPointer(numba.float64), numba.uint64, numba.types.voidptr
    signatures = {
        "density": numba.int64(size, doubles, doubles, doubles, void),
        "expand": numba.int64(size, size, doubles, doubles, void),
    }

    def compiled(cached: bool) -> Any:
        return tuple(
            numba.cfunc(signature, cache=cached, error_model="numpy", pipeline_class=SealedCompiler)(names[name])
            for name, signature in signatures.items()
        )

    if path is None:
        return compiled(False)
    try:
        return compiled(True)
    except Exception:
        # Numba unpickles its files, so damage can raise anything. A fault of ours will come again.
        if graph.asked:
            raise
        cache.discard(path)
        cache.source_file(str(description), source)
        return compiled(True)


class ByPyTensor:
    def __init__(self, space: Unconstrained) -> None:
        self.space = space
        structure, self.arrays = separate(list(space.leaves.values()), [space.logps, space.jacobians], space.evaluate)
        with PYTENSOR_LOCK:
            self.code = _compile(structure)
        self.density, self.expand = (function.address for function in self.code)

    def table(self, centre: Array, frame: Array, jacobian: bool) -> tuple[Array, list[Array]]:
        """The table for a diagonal or lower triangular frame, and the arrays that must live as long as it is used."""
        arrays = [np.array(centre, float), np.array(frame, float, order="C"), *self.arrays, np.array(float(jacobian))]
        entries = [self.space.dim, frame.ndim == 2, arrays[0].ctypes.data, arrays[1].ctypes.data]
        for name, shape in self.space.shapes.items():
            entries += [8 * self.space.places[name].start, *shape]
        for array in arrays[2:]:
            entries += [array.ctypes.data, *array.shape]
        return np.array(entries, np.int64), arrays
