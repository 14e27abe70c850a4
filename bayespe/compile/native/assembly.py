"""Writes a tape as LLVM's assembly.

Lengths, places and numbers come from a table, so other data of the same form give the same text. A loop takes WIDTH
elements at a time and masks those past its end, so every array has room for that many more.
"""

import struct
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.lib.array_utils import byte_bounds

from bayespe.compile.native.expressions import Buffer, Expr, Index, Slot, is_single, places_of
from bayespe.compile.native.functions import CALLED, INLINE
from bayespe.compile.native.tape import Call, Loop, Write, expressions
from bayespe.numbers import Array

WIDTH = 8
_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}
_COMPARISONS = {"lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge", "eq": "oeq", "neq": "une"}
_INTRINSICS = {"abs": "fabs", "roundhalftoeven": "nearbyint", "arctan": "atan"}
_VECTOR = f"<{WIDTH} x double>"
#: The bits of the square root of a half, from which mantissas run.
_ROOT_HALF = 0x3FE6A09E667F3BCD


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


class _Code:
    """Straight code on ``width`` elements at a time. An instruction that is there already is not written again."""

    def __init__(self, module: "Assembly", width: int, prefix: str, outer: "_Code | None" = None) -> None:
        self.module, self.width, self.prefix, self.outer = module, width, prefix, outer
        self.real, self.whole, self.truth = (x if width == 1 else f"<{width} x {x}>" for x in ("double", "i64", "i1"))
        self.lines: list[str] = []
        self.values: dict[Expr, str] = {}
        self._written: dict[str, str] = {}
        self._truths: set[str] = set()
        self._reads: dict[tuple[Buffer, Index], str] = {}

    def write(self, instruction: str, *, fresh: bool = False) -> str:
        if fresh or instruction not in self._written:
            self._written[instruction] = name = f"%{self.prefix}.{len(self.lines)}"
            self.lines.append(f"{name} = {instruction}")
        return self._written[instruction]

    def constant(self, text: object, kind: str = "i64") -> str:
        return str(text) if self.width == 1 else f"splat ({kind} {text})"

    def number(self, value: float) -> str:
        return self.constant(f"0x{_bits(value) % 2**64:016X}", "double")

    def splat(self, name: str, kind: str = "double") -> str:
        """Of a scalar, before the loop."""
        assert self.outer is not None
        if self.width == 1:
            return name
        vector = f"<{self.width} x {kind}>"
        first = self.outer.write(f"insertelement {vector} poison, {kind} {name}, i32 0")
        return self.outer.write(f"shufflevector {vector} {first}, {vector} poison, <{WIDTH} x i32> zeroinitializer")

    def _test(self, instruction: str) -> str:
        self._truths.add(name := self.write(instruction))
        return name

    def as_real(self, name: str) -> str:
        return self.write(f"uitofp {self.truth} {name} to {self.real}") if name in self._truths else name

    def _as_truth(self, name: str) -> str:
        return name if name in self._truths else self._test(f"fcmp une {self.real} {name}, {self.number(0)}")

    def value(self, root: Expr) -> str:
        values, outer = self.values, self.outer
        for x in expressions([root], lambda x: x not in values and (x.varies or outer is None)):
            if x not in values:
                shared = outer and not x.varies and x.kind != "literal"
                values[x] = self.splat(outer.as_real(outer.value(x))) if outer and shared else self._operation(x)
        return values[root]

    def _operation(self, x: Expr) -> str:
        kind, real, args = x.kind, self.real, [self.values[arg] for arg in x.args]
        match kind:
            case "literal":
                return self.number(x.payload)
            case "number":
                return self.module.entry(_bits(x.payload), "double")
            case "read":
                if x.payload not in self._reads:
                    self._reads[x.payload] = self._load(*x.payload)
                return self._reads[x.payload]
            case "and" | "or":
                return self._test(f"{kind} {self.truth} {self._as_truth(args[0])}, {self._as_truth(args[1])}")
            case "switch":
                a, b = map(self.as_real, args[1:])
                return self.write(f"select {self.truth} {self._as_truth(args[0])}, {real} {a}, {real} {b}")
        if kind in INLINE:
            return self.value(INLINE[kind](*x.args))
        a, b = self.as_real(args[0]), self.as_real(args[-1])
        if kind in _ARITHMETIC:
            return self.write(f"{_ARITHMETIC[kind]} contract {real} {a}, {b}")
        if kind in _COMPARISONS:
            return self._test(f"fcmp {_COMPARISONS[kind]} {real} {a}, {b}")
        if kind == "neg":
            return self.write(f"fneg {real} {a}")
        if kind in ("two_to", "exponent", "mantissa"):
            return self._by_bits(kind, a)
        return self.write(f"call {real} {self.module.function(kind, self.width)}({real} {a})")

    def _by_bits(self, kind: str, x: str) -> str:
        real, whole, write, constant = self.real, self.whole, self.write, self.constant
        if kind == "two_to":  # The sum has the biased exponent in its lowest bits.
            bits = write(f"bitcast {real} {write(f'fadd {real} {x}, {self.number(2.0**52 + 1023)}')} to {whole}")
            return write(f"bitcast {whole} {write(f'shl {whole} {bits}, {constant(52)}')} to {real}")
        bits = write(f"bitcast {real} {x} to {whole}")
        k = write(f"ashr {whole} {write(f'sub {whole} {bits}, {constant(_ROOT_HALF)}')}, {constant(52)}")
        if kind == "exponent":
            short = whole.replace("64", "32")
            return write(f"sitofp {short} {write(f'trunc {whole} {k} to {short}')} to {real}")
        rest = write(f"sub {whole} {bits}, {write(f'shl {whole} {k}, {constant(52)}')}")
        return write(f"bitcast {whole} {rest} to {real}")

    def _place(self, buffer: Buffer, index: Index) -> tuple[str, str | None]:
        """The address of this turn's elements; or else that of the buffer, and that of their places in it."""
        module, turn = self.module, f"%{self.prefix}.i"
        if isinstance(index, range) and (is_single(index) or index.step == 1):
            start = module.address(buffer, index.start)
            return start if is_single(index) else self.write(f"getelementptr double, ptr {start}, i64 {turn}"), None
        places = self.write(f"getelementptr i64, ptr {module.places(index)}, i64 {turn}")
        if self.width > 1:
            return module.address(buffer), places
        place = self.write(f"load i64, ptr {places}")
        return self.write(f"getelementptr double, ptr {module.address(buffer)}, i64 {place}"), None

    def _load(self, buffer: Buffer, index: Index) -> str:
        address, places = self._place(buffer, index)
        if places:
            return self.write(f"call {self.real} @gather(ptr {address}, ptr {places})")
        return self.write(f"load {self.real}, ptr {address}, align 8", fresh=True)

    def add(self, write: Write, value: str) -> None:
        address, places = self._place(write.buffer, write.index)
        if places:
            self.lines.append(f"call void @scatter(ptr {address}, ptr {places}, {self.real} {value})")
        else:
            old = self.write(f"load {self.real}, ptr {address}, align 8", fresh=True)
            new = self.write(f"fadd contract {self.real} {old}, {value}")
            self.lines.append(f"store {self.real} {new}, ptr {address}, align 8")


class Assembly:
    """``body`` reads ``%table`` and works in ``%scratch``. They start with the caller's slots, and with ``first``."""

    def __init__(self, first: Buffer, steps: Sequence[Loop | Call], slots: int) -> None:
        self.table: list[int] = [0] * slots
        #: They must live as long as the table is used.
        self.arrays: list[Array] = []
        self.scratch = first.size + WIDTH
        self.functions: dict[str, str] = {}
        self._starts = {first: 0}
        self._addresses: dict[object, str] = {}
        self.body = _Code(self, 1, "s")
        for number, step in enumerate(steps):
            if isinstance(step, Call):
                args = [self.address(x) if isinstance(x, Buffer) else self._array(x) for x in step.args]
                self.body.lines.append(f"call void {self.entry(step.address, 'ptr')}(ptr {', ptr '.join(args)})")
            elif step.count > 1:
                self._loop(step, f"l{number}")
            else:
                for write in step.writes:
                    self.body.add(write, self.body.as_real(self.body.value(write.value)))

    @property
    def definitions(self) -> str:
        return "\n".join([_BY_PLACES, *self.functions.values()])

    def entry(self, value: int, kind: str = "i64") -> str:
        if not isinstance(value, Slot):
            self.table.append(value)
        place = value if isinstance(value, Slot) else len(self.table) - 1
        return self.body.write(f"load {kind}, ptr {self.body.write(f'getelementptr i64, ptr %table, i64 {place}')}")

    def _array(self, values: Array | Slot) -> str:
        if isinstance(values, Slot):
            return self.entry(values, "ptr")
        self.arrays.append(values)
        return self.entry(values.ctypes.data, "ptr")

    def places(self, index: Index) -> str:
        if index not in self._addresses:
            self._addresses[index] = self._array(padded(places_of(index), np.int64))
        return self._addresses[index]

    def address(self, buffer: Buffer, offset: int = 0) -> str:
        if (key := (buffer, offset)) in self._addresses:
            return self._addresses[key]
        if (values := buffer.values) is not None:
            assert not offset
            found = self._array(values if isinstance(values, Slot) or _has_room(values) else padded(values, float))
        else:
            if buffer not in self._starts:
                self._starts[buffer] = self.scratch
                self.scratch += buffer.size + WIDTH * (buffer.size > 1)
            found = self.body.write(
                f"getelementptr double, ptr %scratch, i64 {self.entry(self._starts[buffer] + offset)}"
            )
        self._addresses[key] = found
        return found

    def function(self, kind: str, width: int) -> str:
        """The name of a function of one argument."""
        name, definitions = _function(kind, width)
        self.functions |= definitions
        return name

    def _loop(self, loop: Loop, name: str) -> None:
        body, count = self.body, self.entry(loop.count)
        code = _Code(self, 1 if loop.order else WIDTH, name, body)
        real, zero = code.real, code.number(0)
        code.lines.append(f"%{name}.left = sub i64 {count}, %{name}.done")
        code.lines.append(
            f"%{name}.i = " + (f"sub i64 %{name}.left, 1" if loop.order < 0 else f"add i64 %{name}.done, 0")
        )
        values = [code.as_real(code.value(write.value)) for write in loop.writes]
        if not loop.order:
            first = code.write(f"insertelement {code.whole} poison, i64 %{name}.left, i32 0")
            left = code.write(
                f"shufflevector {code.whole} {first}, {code.whole} poison, <{WIDTH} x i32> zeroinitializer"
            )
            live = code.write(f"icmp sgt {code.whole} {left}, {_lanes()}")
            values = [code.write(f"select {code.truth} {live}, {real} {x}, {real} {zero}") for x in values]
        sums, phis = list[tuple[Write, str]](), []
        for write, value in zip(loop.writes, values, strict=True):
            if is_single(write.index):
                sums.append((write, total := f"%{name}.sum{len(sums)}"))
                grown = code.write(f"fadd contract {real} {total}, {value}")
                phis.append(f"{total} = phi {real} [{zero}, %{name}.before], [{grown}, %{name}.turn]")
            else:
                code.add(write, value)
        body.lines += [
            _LOOP.format(name=name, phis="\n".join(phis), count=count, turn="\n".join(code.lines), width=code.width)
        ]
        for write, total in sums:
            body.add(write, total if loop.order else body.write(f"call double @across({real} {total})"))


@cache
def _function(kind: str, width: int) -> tuple[str, dict[str, str]]:
    """Its name, and the text of each function that it needs. For a lone number, C's exp and log are quickest."""
    code = _Code(module := Assembly(Buffer(0), (), 0), width, "f")
    if kind not in CALLED or (width == 1 and kind in ("exp", "log")):
        name = f"@llvm.{_INTRINSICS.get(kind, kind)}.{f'v{width}' * (width > 1)}f64"
        return name, {name: f"declare {code.real} {name}({code.real})"}
    code.values[x := Expr("argument")], name = "%x", f"@{kind}.{width}"
    result, head = code.value(CALLED[kind](x)), f"define internal {code.real} {name}({code.real} %x) {{"
    return name, module.functions | {name: "\n".join([head, *code.lines, f"ret {code.real} {result} }}"])}


def _has_room(values: Array) -> bool:
    """Whether the numbers can be read where they lie, since their array goes on past them."""
    if values.dtype != float or not values.flags.c_contiguous or not isinstance(values.base, np.ndarray):
        return False
    return byte_bounds(values)[1] + 8 * WIDTH <= byte_bounds(values.base)[1]


def padded(values: Array, dtype: type) -> Array:
    found: Array = np.zeros(values.size + WIDTH, dtype)
    found[: values.size] = values
    return found


@cache
def _lanes() -> str:
    return f"<{', '.join(f'i64 {lane}' for lane in range(WIDTH))}>"


_LOOP = """br label %{name}.before
{name}.before:
br label %{name}.head
{name}.head:
%{name}.done = phi i64 [0, %{name}.before], [%{name}.next, %{name}.turn]
{phis}
%{name}.more = icmp slt i64 %{name}.done, {count}
br i1 %{name}.more, label %{name}.turn, label %{name}.after
{name}.turn:
{turn}
%{name}.next = add i64 %{name}.done, {width}
br label %{name}.head
{name}.after:"""


def _each_lane(text: str) -> str:
    find = "%a{k} = getelementptr i64, ptr %places, i64 {k}\n%p{k} = load i64, ptr %a{k}\n"
    find += "%b{k} = getelementptr double, ptr %base, i64 %p{k}\n%old{k} = load double, ptr %b{k}\n"
    return "\n".join((find + text).format(k=k, next=k + 1, vector=_VECTOR) for k in range(WIDTH))


_ADD_LANE = """%x{k} = extractelement {vector} %v, i32 {k}
%y{k} = fadd double %old{k}, %x{k}
store double %y{k}, ptr %b{k}"""
_BY_PLACES = f"""
define internal {_VECTOR} @gather(ptr %base, ptr %places) {{
%v0 = freeze {_VECTOR} poison
{_each_lane("%v{next} = insertelement {vector} %v{k}, double %old{k}, i32 {k}")}
ret {_VECTOR} %v{WIDTH} }}
define internal void @scatter(ptr %base, ptr %places, {_VECTOR} %v) {{
{_each_lane(_ADD_LANE)}
ret void }}
declare double @llvm.vector.reduce.fadd.v{WIDTH}f64(double, {_VECTOR})
define internal double @across({_VECTOR} %v) {{
%sum = call reassoc double @llvm.vector.reduce.fadd.v{WIDTH}f64(double -0.0, {_VECTOR} %v)
ret double %sum }}"""
