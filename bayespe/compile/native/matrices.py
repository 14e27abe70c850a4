"""Products, Cholesky factors and solves on a tape, by SciPy's BLAS and LAPACK."""

import ctypes
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module

import numpy as np

from bayespe.compile.native.expressions import Buffer, Expr, call, index_of, known, read, switch
from bayespe.compile.native.tape import Call, Tape, adjoint
from bayespe.numbers import Array


@dataclass(frozen=True, slots=True)
class Matrix:
    """Stored column by column."""

    buffer: Buffer
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def adjoint(self) -> "Matrix":
        return Matrix(adjoint(self.buffer), self.rows, self.columns)

    @property
    def is_active(self) -> bool:
        return self.buffer.values is None

    @property
    def places(self) -> Array:
        return np.arange(self.size).reshape(self.columns, self.rows).T

    def elements(self, transposed: bool = False) -> Expr:
        return read(self.buffer, index_of(self.places) if transposed else range(self.size))


@cache
def _address(library: str, name: str) -> int:
    capsule = import_module(f"scipy.linalg.cython_{library}").__pyx_capi__[name]
    label = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, label))


def fortran(tape: Tape, library: str, name: str, *args: Matrix | Buffer | str | int | float) -> None:
    """Call a routine, which takes everything by address."""

    def passed(x: Matrix | Buffer | str | int | float) -> Buffer | Array:
        if isinstance(x, Matrix | Buffer):
            return x.buffer if isinstance(x, Matrix) else x
        return np.array([x], {str: "S1", int: "intc", float: "float64"}[type(x)])

    tape.steps.append(Call(_address(library, name), list(map(passed, args))))


class Algebra:
    """Each public method also records how its result's adjoint goes back (Giles 2008; Murray 2016)."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self._call = tape, partial(fortran, tape)

    def _like(self, a: Matrix, value: Expr) -> Matrix:
        return Matrix(self.tape.stored(value, a.size), a.rows, a.columns)

    def _multiply(self, a: Matrix, b: Matrix, flags: str, into: Matrix | None = None) -> Matrix:
        """Adds the product of the matrices, each transposed where its flag is T."""
        rows, inner = (a.columns, a.rows) if flags[0] == "T" else (a.rows, a.columns)
        columns = b.rows if flags[1] == "T" else b.columns
        into = into or Matrix(Buffer(rows * columns), rows, columns)
        if columns == 1:
            self._call("blas", "dgemv", flags[0], a.rows, a.columns, 1.0, a, a.rows, b, 1, 1.0, into, 1)
        else:
            self._call("blas", "dgemm", *flags, rows, columns, inner, 1.0, a, a.rows, b, b.rows, 1.0, into, rows)
        return into

    def product(self, a: Matrix, b: Matrix) -> Matrix:
        c = self._multiply(a, b, "NN")

        def pull() -> None:
            if a.is_active:
                self._multiply(c.adjoint, b, "NT", a.adjoint)
            if b.is_active:
                self._multiply(a, c.adjoint, "TN", b.adjoint)

        self.tape.on_reverse(c.buffer, pull)
        return c

    def _copy(self, a: Matrix) -> Matrix:
        """One that the reverse pass takes no note of."""
        copy = Matrix(Buffer(a.size), a.rows, a.columns)
        self._call("blas", "dcopy", a.size, a, 1, copy, 1)
        return copy

    def _checked(self, a: Matrix, info: Buffer, kept: Array | None = None) -> Matrix:
        """NaN where LAPACK reported a failure. Its integer is zero just where the double in its place is."""
        value = a.elements() if kept is None else switch(known(kept.T.ravel()), a.elements(), 0)
        return self._like(a, switch(call("eq", read(info), 0), value, np.nan))

    def _solved(self, a: Matrix, b: Matrix, triangle: str | None, flag: str = "N", side: str = "L") -> Matrix:
        x, n = self._copy(b), a.rows
        if triangle:
            self._call("blas", "dtrsm", side, triangle, flag, "N", b.rows, b.columns, 1.0, a, n, x, b.rows)
            return x
        factor, pivots, info = self._copy(a), Buffer(n), Buffer(1)
        self._call("lapack", "dgetrf", n, n, factor, n, pivots, info)
        self._call("lapack", "dgetrs", flag, n, b.columns, factor, n, pivots, x, n, info)
        return x

    def solve(self, a: Matrix, b: Matrix, triangle: str | None = None) -> Matrix:
        """With a ``triangle``, L or U, the rest of the matrix counts as zeros."""
        x, ones = self._solved(a, b, triangle), np.ones((a.rows, a.rows))

        def pull() -> None:
            back = self._solved(a, x.adjoint, triangle, "T")
            if b.is_active:
                self.tape.add(b.adjoint.buffer, range(b.size), back.elements(), b.size)
            if a.is_active:
                used = known({"L": np.tril(ones), "U": np.triu(ones), None: ones}[triangle].T.ravel())
                outer = self._multiply(back, x, "NT")
                self.tape.add(a.adjoint.buffer, range(a.size), switch(used, -outer.elements(), 0), a.size)

        self.tape.on_reverse(x.buffer, pull)
        return x

    def cholesky(self, a: Matrix) -> Matrix:
        """The lower factor, from the lower triangle."""
        raw, info, n = self._copy(a), Buffer(1), a.rows
        self._call("lapack", "dpotrf", "L", n, raw, n, info)

        def pull() -> None:
            halved = known((np.tri(n) - np.eye(n) / 2).T.ravel())
            inner = self._like(a, self._multiply(factor, raw.adjoint, "TN").elements() * halved)
            both = self._solved(factor, self._solved(factor, inner, "L", "T"), "L", side="R")
            self.tape.add(a.adjoint.buffer, range(a.size), (both.elements() + both.elements(True)) * halved, a.size)

        self.tape.on_reverse(raw.buffer, pull)
        factor = self._checked(raw, info, np.tri(n))
        return factor
