"""Machine code: the density in the form that nutpie calls, and sums of terms in the same form."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from bayespe.compile.native.assembly import WIDTH, Assembly, padded
from bayespe.compile.native.expressions import FIRST, Buffer, Expr, Slot, Unlisted, index_of, literal, read
from bayespe.compile.native.lowering import Lowering
from bayespe.compile.native.matrices import fortran
from bayespe.compile.native.tape import Call, Loop, Tape, adjoint
from bayespe.compile.unconstrained import Unconstrained
from bayespe.graph.evaluate import Evaluator, Values
from bayespe.graph.nodes import Node
from bayespe.numbers import Array
from bayespe.numerics.threads import side_by_side

#: The head of the table. The frame is the sum of a diagonal and a square matrix, whose order may be 0.
_DIM, _BYTES, _RESULTS, _SHARE, _CENTRE, _DIAGONAL, _ORDER, _SQUARE = _SLOTS = tuple(map(Slot, range(8)))
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, *[ctypes.c_void_p] * 4)
#: The array elements that make it worth handing some points to another thread.
_THREAD_SHARE = 10**7

# Several points may lie end to end. Codes above zero are divergences to nutpie. Chains share the table, so the scratch
# cannot lie in it.
_DENSITY = """
declare ptr @malloc(i64)
declare void @free(ptr)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
define i64 @expand() {{ ret i64 0 }}
define i64 @density(i64 %length, ptr %z, ptr %slope, ptr %value, ptr %table) {{
start:
%dim = load i64, ptr %table
%row = shl i64 %dim, 3
%place = getelementptr i64, ptr %table, i64 1
%bytes = load i64, ptr %place
%third = getelementptr i64, ptr %table, i64 2
%results = load i64, ptr %third
%output = shl i64 %results, 3
%scratch = call ptr @malloc(i64 %bytes)
%missing = icmp eq ptr %scratch, null
br i1 %missing, label %failed, label %head
failed:
ret i64 -1
head:
%point = phi i64 [0, %start], [%next, %tail]
%code = phi i64 [0, %start], [%worst, %tail]
%first = mul i64 %point, %dim
%more = icmp ult i64 %first, %length
br i1 %more, label %work, label %end
work:
call void @llvm.memset.p0.i64(ptr %scratch, i8 0, i64 %bytes, i1 false)
%from = getelementptr double, ptr %z, i64 %first
call void @llvm.memcpy.p0.p0.i64(ptr %scratch, ptr %from, i64 %row, i1 false)
{body}
br label %tail
tail:
%written = mul i64 %point, %results
%to = getelementptr double, ptr %slope, i64 %written
call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr {slope}, i64 %output, i1 false)
%own = getelementptr double, ptr %value, i64 %point
store double {value}, ptr %own
%finite = fcmp oeq double {check}, 0.0
%worst = select i1 %finite, i64 %code, i64 2
%next = add i64 %point, 1
br label %head
end:
call void @free(ptr %scratch)
ret i64 %code
}}"""


@lru_cache(maxsize=256)
def _compile(text: str) -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), opt=1, jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(text), machine)
    engine.finalize_object()
    return engine


def evaluated(address: int, table: Array, points: Array, results: int, cost: int) -> tuple[Array, Array]:
    """The number and the row of results that the code at an address gives for each row of points."""
    points, call, step = np.ascontiguousarray(points, float), _SIGNATURE(address), max(1, _THREAD_SHARE // cost)
    value, rows = np.empty(len(points)), np.empty((len(points), results))

    def evaluate(own: slice) -> None:
        call(
            points[own].size, points[own].ctypes.data, rows[own].ctypes.data, value[own].ctypes.data, table.ctypes.data
        )

    parts = [slice(start, start + step) for start in range(0, len(points), step)]
    side_by_side(evaluate, parts, threaded=len(parts) > 1)
    return value, rows


class _Machine:
    def __init__(self, tape: Tape, point: Buffer, results: Buffer, value: Expr, check: Expr) -> None:
        assembly = Assembly(point, tape.steps, len(_SLOTS))
        ends = {"value": assembly.body.value(value), "check": assembly.body.value(check)}
        ends["slope"] = assembly.address(results)
        #: It holds the machine code.
        self.code = _compile(assembly.definitions + _DENSITY.format(body="\n".join(assembly.body.lines), **ends))
        self.density, self.expand = map(self.code.get_function_address, ("density", "expand"))
        self._table, self.arrays = np.array(assembly.table, np.int64), assembly.arrays
        self._table[[_DIM, _BYTES, _RESULTS]] = point.size, 8 * (assembly.scratch + WIDTH), results.size


class NativeSums(_Machine):
    """Raises Unlisted for terms that it cannot run, or whose matrices NumPy does better for many points at once."""

    def __init__(
        self, evaluate: Evaluator, leaves: Mapping[str, Node], terms: Sequence[tuple[Node, Array]], count: int
    ) -> None:
        ends = np.cumsum([0, *map(evaluate.size, leaves.values())])
        tape, point, sums = Tape(), Buffer(int(ends[-1])), Buffer(count)
        places = {x: (point, np.arange(a, b)) for x, a, b in zip(leaves.values(), ends, ends[1:], strict=False)}
        lowering = Lowering(tape, evaluate, places)
        for node, labels in terms:
            if len(own := np.flatnonzero(labels >= 0)):
                tape.add(sums, index_of(labels[own]), lowering.part(node, index_of(own)), len(own))
        if any(isinstance(step, Call) for step in tape.steps):
            raise Unlisted("linear algebra")
        super().__init__(tape, point, sums, literal(0), literal(0))
        self._names, self._count = list(leaves), count
        self._cost = 100 + sum(20 * step.count for step in tape.steps if isinstance(step, Loop))

    def __call__(self, values: Values) -> Array:
        points = np.concatenate([values[name].T for name in self._names], axis=1)
        return evaluated(self.density, self._table, points, self._count, self._cost)[1].T


class Native(_Machine):
    """Raises Unlisted for a graph that it cannot run."""

    def __init__(self, space: Unconstrained) -> None:
        tape, dim, every = Tape(), space.dim, range(space.dim)
        z, u, total, check = Buffer(dim), Buffer(dim), Buffer(1), Buffer(1)

        def turn(flag: str, x: Buffer, into: Buffer) -> None:
            order = Buffer(1, _ORDER)
            fortran(tape, "blas", "dgemv", flag, order, order, 1.0, Buffer(0, _SQUARE), dim, x, 1, 1.0, into, 1)

        centre, diagonal = (read(Buffer(dim, slot), every) for slot in (_CENTRE, _DIAGONAL))
        tape.add(u, every, centre + diagonal * read(z, every), dim)
        turn("T", z, u)
        tape.on_reverse(u, lambda: turn("N", adjoint(u), adjoint(z)))
        leaves = {x: (u, np.arange(dim)[space.places[name]]) for name, x in space.leaves.items()}
        lowering, terms = Lowering(tape, space.evaluate, leaves), dict[int, Expr]()
        jacobians = [(count, x * read(Buffer(1, _SHARE))) for count, x in lowering.terms(space.jacobians)]
        for count, term in [*lowering.terms(space.logps), *jacobians]:
            terms[count] = terms[count] + term if count in terms else term
        tape.finish(terms, total)
        tape.add(check, FIRST, 0 * (read(total) + read(adjoint(z), every) + read(u, every)), dim)
        super().__init__(tape, z, adjoint(z), read(total), read(check))

    def table(self, centre: Array, frame: Array, jacobian: bool) -> tuple[Array, list[Array]]:
        dense = frame.ndim == 2
        arrays = {
            _SHARE: padded(np.array([jacobian]), float),
            _CENTRE: padded(centre, float),
            _DIAGONAL: padded(0 * centre if dense else frame, float),
            _ORDER: np.array([len(frame) * dense], np.intc),
            _SQUARE: np.array(frame, float, order="C"),
        }
        table = self._table.copy()
        table[list(arrays)] = [array.ctypes.data for array in arrays.values()]
        return table, list(arrays.values())
