"""Vector code that is written as Python expressions, and compiled into numba's kernels.

An operation on a `Value` emits an LLVM instruction. So one formula serves for one number and for
many, a loop is vectorised whatever the compiler would have thought of it, and compiling is quick.
Nothing is fused or reordered, so a number rounds the same wherever it lies.
"""

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

F32, F64 = ir.FloatType(), ir.DoubleType()
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
_BITS = {F32: 32, F64: 64}
Number: TypeAlias = "Value | float"


def bytes_in(kind: ir.Type) -> int:
    return int(_BITS.get(kind) or kind.width) // 8


def _operator(on_floats: str, on_integers: str = "", *given: str, swapped: bool = False) -> Any:
    def emit(left: "Value", right: Number) -> "Value":
        a, b = left.code.matched(left, right)[:: -1 if swapped else 1]
        instruction = getattr(a.code.builder, on_floats if a.kind in _BITS else on_integers)
        return Value(a.code, instruction(*given, a.held, b.held))

    return emit


class Value:
    """A number or a vector of them. In mixed arithmetic float32 wins, as a tensor does in torch."""

    def __init__(self, code: "Code", held: ir.Value) -> None:
        self.code, self.held = code, held
        self.kind, self.length = getattr(held.type, "element", held.type), _length(held.type)

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", swapped=True)
    __and__, __or__, __xor__ = _operator("", "and_"), _operator("", "or_"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")
    __lt__ = _operator("fcmp_ordered", "icmp_signed", "<")
    __gt__ = _operator("fcmp_ordered", "icmp_signed", ">")
    __eq__ = _operator("fcmp_ordered", "icmp_signed", "==")
    __ne__ = _operator("fcmp_unordered", "icmp_signed", "!=")

    def __bool__(self) -> bool:
        raise TypeError("A value is not known yet. Use where().")

    def __neg__(self) -> "Value":
        return Value(self.code, self.code.builder.fneg(self.held))

    def __invert__(self) -> "Value":
        return Value(self.code, self.code.builder.not_(self.held))

    def __abs__(self) -> "Value":
        return self.code.call("fabs", self)

    def __pow__(self, power: Number) -> "Value":
        return self.code.call("pow", self, power)

    def __rpow__(self, base: Number) -> "Value":
        return self.code.call("pow", base, self)

    def __getitem__(self, place: "Value | int") -> "Value":
        index = place.held if isinstance(place, Value) else I32(place)
        return Value(self.code, self.code.builder.extract_element(self.held, index))

    def to(self, kind: ir.Type) -> "Value":
        """Converted. An integer is taken to have no sign."""
        if kind == self.kind:
            return self
        if self.kind in _BITS:
            name = "fpext" if kind == F64 else "fptrunc"
        else:
            name = (
                "uitofp" if kind in _BITS else "zext" if kind.width > self.kind.width else "trunc"
            )
        return Value(self.code, getattr(self.code.builder, name)(self.held, _of(kind, self.length)))

    def bits(self, kind: ir.Type) -> "Value":
        """The same bits, read as another type of the same width."""
        return Value(self.code, self.code.builder.bitcast(self.held, _of(kind, self.length)))

    def repeated(self, length: int) -> "Value":
        return self if self.length == length else vector([self] * length)

    def take(self, places: "Value") -> "Value":
        return vector([self[places[i]] for i in range(places.length)])

    def blended(self, other: "Value", flags: "Value") -> "Value":
        """Itself where a flag is 1, and `other` where it is 0.

        LLVM would turn a `where` that is stored back into a masked store, which is slow on AMD's.
        """
        word = ir.IntType(8 * bytes_in(self.kind))
        new, old = self.bits(word), other.bits(word)
        return (old ^ (old ^ new) & 0 - flags.to(word)).bits(self.kind)  # type: ignore[no-any-return]

    def any(self) -> "Value":
        flags = self.code.builder.bitcast(self.held, ir.IntType(self.length))
        return Value(self.code, flags) != 0  # type: ignore[no-any-return]


def vector(items: Sequence[Value]) -> Value:
    code, held = items[0].code, ir.VectorType(items[0].kind, len(items))(ir.Undefined)
    for place, item in enumerate(items):
        held = code.builder.insert_element(held, item.held, I32(place))
    return Value(code, held)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Eight vectors of four as four of eight, by the shuffles that every processor has."""
    code = rows[0].code

    def picked(first: Value, second: Value, places: list[int]) -> Value:
        order = code.constant(places, I32).held
        return Value(code, code.builder.shuffle_vector(first.held, second.held, order))

    def woven(first: Value, second: Value, places: list[int]) -> list[Value]:
        return [picked(first, second, [place + skip for place in places]) for skip in (0, 2)]

    a, b, c, d = (picked(rows[i], rows[i + 4], list(range(8))) for i in range(4))
    singly, in_pairs = [0, 8, 1, 9, 4, 12, 5, 13], [0, 1, 8, 9, 4, 5, 12, 13]
    halves = zip(woven(a, b, singly), woven(c, d, singly), strict=True)
    return [column for pair in halves for column in woven(*pair, in_pairs)]


def where(condition: Value, yes: Number, no: Number) -> Value:
    a, b = (code := condition.code).matched(yes, no)
    length = max(condition.length, a.length)
    choices = a.repeated(length).held, b.repeated(length).held
    return Value(code, code.builder.select(condition.held, *choices))


def seldom(condition: Value, change: Callable[[], Value], usual: Value) -> Value:
    """As `where`, for an option that is mostly off. A branch takes less than its arithmetic."""
    return condition.code.either(condition, lambda: [change()], lambda: [usual], likely=False)[0]


def sqrt(value: Value) -> Value:
    return value.code.call("sqrt", value)


class Code:
    """The function that is being written."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def constant(self, number: Any, kind: ir.Type) -> Value:
        """A list makes a vector."""
        length = len(number) if isinstance(number, list) else 1
        return Value(self, _of(kind, length)(number))

    def matched(self, *numbers: Number) -> list[Value]:
        """With one type and length. Python's numbers follow the others, or are float64."""
        values = [number for number in numbers if isinstance(number, Value)]
        kinds, length = [v.kind for v in values], max([1, *(v.length for v in values)])
        kind = F32 if F32 in kinds else F64 if F64 in kinds or not kinds else kinds[0]
        each = (n.to(kind) if isinstance(n, Value) else self.constant(n, kind) for n in numbers)
        return [value.repeated(length) for value in each]

    def call(self, name: str, *numbers: Number) -> Value:
        """One of LLVM's functions of floating-point numbers."""
        first, *_ = values = self.matched(*numbers)
        suffix = f"v{first.length}" * (first.length > 1) + f"f{_BITS[first.kind]}"
        signature = ir.FunctionType(first.held.type, [first.held.type] * len(values))
        module = self.builder.module
        function = cgutils.get_or_insert_function(module, signature, f"llvm.{name}.{suffix}")
        return Value(self, self.builder.call(function, [value.held for value in values]))

    def load(self, address: Value, kind: ir.Type, length: int = 1) -> Value:
        pointer = self.builder.inttoptr(address.held, _of(kind, length).as_pointer())
        return Value(self, self.builder.load(pointer, align=1))

    def store(self, address: Value, value: Value) -> None:
        pointer = self.builder.inttoptr(address.held, value.held.type.as_pointer())
        self.builder.store(value.held, pointer, align=1)

    def range(self, stop: Value, step: Value | int = 1) -> Iterator[Value]:
        """The body of a `for` over this becomes the body of a loop."""
        stride = step.held if isinstance(step, Value) else I64(step)
        with cgutils.for_range_slice(self.builder, I64(0), stop.held, stride, I64) as (i, _):
            yield Value(self, i)

    def when(self, condition: Value, *, likely: bool | None = None) -> Any:
        """A context whose code runs only if `condition` holds."""
        return self.builder.if_then(condition.held, likely)

    def either(
        self, condition: Value, *ways: Callable[[], Sequence[Value]], likely: bool | None = None
    ) -> list[Value]:
        """Runs the first of two ways if `condition` holds, and otherwise the second."""
        outcomes = []
        with self.builder.if_else(condition.held, likely) as branches:
            for branch, way in zip(branches, ways, strict=True):
                with branch:
                    outcomes.append((way(), self.builder.block))
        joined = [self.builder.phi(value.held.type) for value in outcomes[0][0]]
        for values, block in outcomes:
            for phi, value in zip(joined, values, strict=True):
                phi.add_incoming(value.held, block)
        return [Value(self, phi) for phi in joined]

    def variable(self, value: Value) -> "Variable":
        return Variable(self, cgutils.alloca_once_value(self.builder, value.held))


class Variable:
    """What a loop carries from one round to the next."""

    def __init__(self, code: Code, slot: ir.Value) -> None:
        self._code, self._slot = code, slot

    def get(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._code.builder.store(value.held, self._slot)


class Record(SimpleNamespace):
    """A numpy record's fields, read once. `type` is numba's type for it."""


def primitive(result: types.Type) -> Callable[[Callable[..., Any]], Any]:
    """Make `write(code, *arguments)` a function that kernels can call.

    It is given a `Value` for each number, a list for each tuple and a `Record` for each record.
    """

    def declare(write: Callable[..., Any]) -> Any:
        def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            code = Code(builder)
            returned = write(code, *_unpacked(code, signature.args[0], given[0]))
            if isinstance(result, types.BaseTuple):
                return context.make_tuple(builder, result, [value.held for value in returned])
            return context.get_dummy_value() if returned is None else returned.held

        def typed(_: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types([*map(types.unliteral, arguments)])), emit

        return intrinsic(typed)

    return declare


def _unpacked(code: Code, kind: Any, held: ir.Value) -> Any:
    if isinstance(kind, types.BaseTuple):
        items = zip(kind, cgutils.unpack_tuple(code.builder, held, len(kind)), strict=True)
        return [_unpacked(code, *item) for item in items]
    if not isinstance(kind, types.Record):
        return Value(code, held)
    start, fields = code.builder.bitcast(held, I8.as_pointer()), {}
    for name, field in kind.fields.items():
        stored = {types.float64: F64, types.int64: I64, types.boolean: I8}[field.type]
        place = code.builder.bitcast(
            code.builder.gep(start, [I64(field.offset)]), stored.as_pointer()
        )
        value = Value(code, code.builder.load(place, align=1))
        fields[name] = value != 0 if stored == I8 else value
    return Record(type=kind, **fields)


def _length(kind: ir.Type) -> int:
    return int(getattr(kind, "count", 1))


def _of(kind: ir.Type, length: int) -> ir.Type:
    return kind if length == 1 else ir.VectorType(kind, length)
