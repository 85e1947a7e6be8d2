"""The inner loops, which apply any rule to numbers of any dtype.

`o` is a group's options. `zero` has the type in which numbers are stored, with uint16 standing for
bfloat16. `ages` is the address of a thread's table of factors by age, and a number below 2 ** 31
that no other options or dtype have. Launches with the same ones share their entries.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from numba import types

from optimgr._kernels.cpu.rules import ARITHMETIC
from optimgr._kernels.cpu.vectors import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Code,
    Record,
    Value,
    bytes_in,
    primitive,
    transposed,
    where,
)

WIDTH = 8  # Numbers in a vector.
_DOUBLE = 2 * WIDTH  # Where nothing is permuted. With AVX-512 that takes one instruction, not two.
_AGES, _ENTRY = 4096, 32  # An entry has a tag, and three factors at most.
TABLE_BYTES = _AGES * _ENTRY
_GROUP = 4 * WIDTH  # Cells that are skipped together. Fewer would make that hard to predict.
_KEPT = 4  # Numbers for each cell: three factors at most, and whether it is new.
KEPT_BYTES = 8 * _KEPT
_LARGEST = 2**32 - 1  # Of the ages that a tag tells apart. No cell's own count reaches it.
_PLACES = list(range(WIDTH))
Values = Sequence[Value]


def _place(age: Value) -> Any:
    return (age & _AGES - 1) * _ENTRY


def _widened(stored: Value) -> Any:
    return (stored.to(I32) << 16).bits(F32) if stored.kind == I16 else stored


def _narrowed(value: Value, zero: Value) -> Value:
    if zero.kind != I16:
        return value.to(zero.kind)
    bits = value.to(F32).bits(I32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return where(value == value, nearest, 0x7FC0).to(I16)


class _Step:
    """Writes the code for the parts of one rule's step."""

    def __init__(self, code: Code, o: Record, zero: Value, ages: Values) -> None:
        self._code, self._o, self._zero, self._ages = code, o, zero, ages
        self._arithmetic = ARITHMETIC[o.type]
        self.rule, self.size = self._arithmetic.rule, bytes_in(zero.kind)
        self.kind = F64 if zero.kind == F64 else F32  # Of the arithmetic, and of sums.
        self._tabled = F64 if self.rule.scalars else self.kind
        o.as_stored = lambda value: _widened(_narrowed(value, zero))

    def by_age(self, age: Value) -> Values:
        """From the table, into which they are put if they are not there."""
        code, entry = self._code, self._ages[0] + _place(age)
        is_told, size = age < _LARGEST, bytes_in(self._tabled)
        tag = self._ages[1] << 32 | where(is_told, age, _LARGEST)
        with code.when((code.load(entry, I64) != tag) | ~is_told, likely=False):
            factors = [f.to(self._tabled) for f in self._arithmetic.by_age(self._o, age.to(F64))]
            for place, value in enumerate(factors):
                code.store(entry + 8 + size * place, value)
            if factors:
                code.store(entry, tag)
        return [code.load(entry + 8 + size * place, self._tabled) for place in range(len(factors))]

    def by_ages(self, ages: Value) -> Values:
        """For a vector of them. Neighbours are often of one age."""
        code, factors = self._code, list[Value]()

        def alike() -> Values:
            factors.extend(factor.repeated(WIDTH) for factor in self.by_age(ages[0].to(I64)))
            return factors

        def one_by_one() -> Values:
            found = [code.variable(ages.to(self._tabled)) for _ in factors]
            for place in code.range(code.constant(WIDTH, I64)):
                for held, factor in zip(found, self.by_age(ages[place].to(I64)), strict=True):
                    held.set(where(code.constant(_PLACES, I64) == place, factor, held.get()))
            return [held.get() for held in found]

        def mixed() -> Values:
            entries = [self._ages[0] + _place(ages)[i].to(I64) for i in _PLACES]
            fours = range(0, 8 + len(factors) * bytes_in(self._tabled), 16)
            rows = ([code.load(entry + at, I32, 4) for entry in entries] for at in fours)
            age, serial, *words = (word for each in rows for word in transposed(each))
            if self._tabled == F64:
                pairs = zip(words[::2], words[1::2], strict=True)
                words = [low.to(I64) | high.to(I64) << 32 for low, high in pairs]
            listed = [word.bits(self._tabled) for word in words[: len(factors)]]
            is_other = (age != ages) | (serial != self._ages[1].to(I32))
            return code.either(is_other.any(), one_by_one, lambda: listed)

        return code.either(~(ages != ages[0]).any(), alike, mixed)

    def advance(self, factors: Values, scalars: Values, wide: Value, first: Value) -> Any:
        """The factors for `update`, and the next scalars, which are float32 unless `wide`."""

        def rounded(value: Value) -> Value:
            return where(wide, value, value.to(F32).to(F64))

        pairs = zip(self.rule.scalars, scalars, strict=False)
        used = [where(first, rounded(self._fresh(item)), held) for item, held in pairs]
        factors, scalars = self._arithmetic.advance(self._o, factors, rounded, *used)
        return [factor.to(self.kind) for factor in factors], scalars

    def gradient(self, address: Value, at: Value, length: int, summed: Value) -> Value:
        """A sum is rounded as it would be in `p.grad`."""

        def load(kind: Any) -> Values:
            return [self._code.load(address + at * bytes_in(kind), kind, length)]

        if self._zero.kind == self.kind:
            return load(self.kind)[0]
        sums = lambda: [_narrowed(load(self.kind)[0], self._zero)]  # noqa: E731
        return _widened(self._code.either(summed, sums, partial(load, I16))[0])  # type: ignore[no-any-return]

    def update(
        self,
        addresses: Values,
        grad: Value,
        factors: Values,
        *,
        first: Value,
        blank: Value | None = None,
        live: Value | None = None,
    ) -> None:
        """Step the values and planes at `addresses`. What is not `live` is written back as it was.

        In a `first` step a plane that starts late is fresh. If it is `blank`, they all are.
        """
        code, o, planes = self._code, self._o, self.rule.planes
        nothing = [self._zero.repeated(grad.length) * 0]
        switches = [None, *(getattr(o, p.when) != 0 if p.when else None for p in planes)]
        stored = []
        for address, is_on in zip(addresses, switches, strict=False):
            load = lambda at=address: [code.load(at, self._zero.kind, grad.length)]  # noqa: E731
            stored += load() if is_on is None else code.either(is_on, load, lambda: nothing)
        value, *state = map(_widened, stored)
        for i, plane in enumerate(planes):
            if (is_fresh := first if plane.starts_late else blank) is not None:
                state[i] = where(is_fresh, o.as_stored(self._fresh(plane)), state[i])
        results = self._arithmetic.update(o, factors, value, grad, *state)
        for address, is_on, old, result in zip(addresses, switches, stored, results, strict=False):
            new = _narrowed(result, self._zero)
            with code.when(code.constant(1, I8) != 0 if is_on is None else is_on):
                code.store(address, new if live is None else new.blended(old, live))

    def _fresh(self, item: Any) -> Any:
        is_option = isinstance(item.fresh, str)
        return getattr(self._o, item.fresh) if is_option else self._code.constant(item.fresh, F64)


@primitive(types.UniTuple(types.float64, 2))
def update_run(
    code: Code,
    o: Record,
    zero: Value,
    ages: Values,
    memory: Values,
    gradient: Values,
    count: Value,
    clock: Values,
) -> Values:
    """Step `count` numbers of one age, and return the next scalars.

    `memory` has the addresses of values and planes, and whether the planes are blank. `gradient` is
    an address, and whether it holds sums. `clock` has the age, whether the state is new, whether
    scalars are float64, and two of them.
    """
    step, (*addresses, blank), (grad, summed) = _Step(code, o, zero, ages), memory, gradient
    age, first, wide, *scalars = clock
    factors, advanced = step.advance(step.by_age(age), scalars, wide, first)

    def update(at: Value, length: int) -> None:
        here = [address + at * step.size for address in addresses]
        values = step.gradient(grad, at, length, summed)
        step.update(here, values, factors, first=first, blank=blank)

    for at in code.range(count & -_DOUBLE, _DOUBLE):
        update(at, _DOUBLE)
    with code.when(count & WIDTH != 0):
        update(count & -_DOUBLE, WIDTH)
    for at in code.range(count & WIDTH - 1):
        update(at + (count & -WIDTH), 1)
    return [*advanced, *scalars[len(advanced) :]]


@primitive(types.int64)
def update_cells(
    code: Code, o: Record, zero: Value, ages: Values, job: Record, gradient: Values, cells: Values
) -> Value:
    """Step narrow cells under a mask, a vector of them at a time, and return the highest age.

    `cells` has the number of the first, how many (whole vectors), the address of a flag for each,
    and that of room for their factors. These are worked out a group ahead, so that no update waits
    for them.
    """
    step, (grad, summed), (start, count, flags, room) = _Step(code, o, zero, ages), gradient, cells
    addresses = job.values, job.plane0, job.plane1, job.plane2
    places, has_clocks = code.constant(_PLACES, I32), job.ticks != 0
    # To divide small numbers by multiplying. With 16 bits, LLVM permutes number by number.
    inverse = ((job.unit + 0xFFFFF) // job.unit).to(I32)
    oldest, has_late = code.variable(places * 0), any(p.starts_late for p in step.rule.planes)

    # The bits of a cell's number that say where its factors are kept. Repeats need them all.
    # Without clocks all have the same, and those of the first two vectors serve.
    ring = where(job.repeats == 1, code.constant(2 * _GROUP - 1, I64), -1)
    ring = where(has_clocks, ring, _DOUBLE - 1)

    def is_wanted(group: Value) -> Any:
        """The desk has flags beyond `count`. One that is set costs only time."""
        return (code.load(flags + group, I64, _GROUP // 8) != 0).any()

    def kept(done: Value, place: int) -> Any:
        """One factor of two vectors lies side by side, so that one load can take both."""
        at = (done & ring & -_DOUBLE) * _KEPT + place * _DOUBLE + (done & ring & WIDTH)
        return room + at * bytes_in(step.kind)

    def live(done: Value, length: int = WIDTH) -> Any:
        return code.load(flags + done, I8, length).to(I32)

    def tick(done: Value) -> Values:
        """The factors, and last whether a cell is new, if that matters."""
        flag, cell = live(done), start + done
        ticks, *scalars = _read_clocks(code, job, cell, len(step.rule.scalars))
        age, first = ticks + 1, (ticks == 0) & has_clocks | (job.fresh != 0)
        factors, advanced = step.advance(step.by_ages(age), scalars, job.wide != 0, first)
        reached = age & 0 - flag
        oldest.set(where(reached > oldest.get(), reached, oldest.get()))
        with code.when(has_clocks):
            counted = age if step.rule.counts_steps else places * 0 + 1
            pairs = zip([counted, *advanced], [ticks, *scalars], strict=True)
            _write_clocks(code, job, cell, [new.blended(old, flag) for new, old in pairs])
        return [*factors, first.to(step.kind)] if has_late else factors

    def update(at: Value, live: Value, *factors: Value) -> None:
        here = [address + (start * job.unit + at) * step.size for address in addresses]
        values = step.gradient(grad, at, live.length, summed)
        first, factors = (factors[-1], factors[:-1]) if has_late else (live, factors)
        step.update(here, values, factors, first=first != 0, live=live)

    def cells_in(group: Value) -> Value:
        return where(count - group < _GROUP, count - group, _GROUP)

    def vectors(group: Value, length: int = WIDTH) -> Iterator[Value]:
        for done in code.range(cells_in(group), length):
            yield group + done

    def recalled(done: Value, length: int = WIDTH) -> Values:
        known = (code.load(kept(done, i), step.kind, length) for i in range(len(factors)))
        return [live(done, length), *known]

    for repeat in code.range(job.repeats - job.first_repeat):
        skip = (job.first_repeat + repeat) * job.total
        ticked = where(repeat == 0, where(has_clocks, count, 1), 0)
        for ahead in code.range(count + _GROUP, _GROUP):
            with code.when(ahead < ticked), code.when(is_wanted(ahead) | ~has_clocks):
                for done in vectors(ahead):
                    for place, factor in enumerate(factors := tick(done)):
                        code.store(kept(done, place), factor)
            with code.when(ahead != 0), code.when(is_wanted(group := ahead - _GROUP)):
                with code.when(is_doubled := (job.unit == 1) & (cells_in(group) & WIDTH == 0)):
                    for done in vectors(group, _DOUBLE):
                        update(skip + done, *recalled(done, _DOUBLE))
                with code.when(~is_doubled):
                    for done in vectors(group):
                        at, held = skip + done * job.unit, recalled(done)
                        scaled = code.variable(places * inverse)
                        for offset in code.range(job.unit * WIDTH, WIDTH):
                            owners = scaled.get() >> 20
                            scaled.set(scaled.get() + inverse * WIDTH)
                            update(at + offset, *(each.take(owners) for each in held))
    highest = oldest.get()[0]
    for place in _PLACES:
        highest = where(oldest.get()[place] > highest, oldest.get()[place], highest)
    return highest.to(I64)


def _read_clocks(code: Code, job: Record, cell: Value, scalars: int) -> Values:
    def load(kind: Any) -> Values:
        grids = (job.grid0, job.grid1)[:scalars]
        return [code.load(grid + cell * bytes_in(kind), kind, WIDTH).to(F64) for grid in grids]

    def by_cell() -> Values:
        ticks = code.load(job.ticks + cell * 4, I32, WIDTH)
        return [ticks, *code.either(job.wide != 0, partial(load, F64), partial(load, F32))]

    shared = [job.count.to(I32), *(job.scalar0, job.scalar1)[:scalars]]
    return code.either(job.ticks != 0, by_cell, lambda: [v.repeated(WIDTH) for v in shared])


def _write_clocks(code: Code, job: Record, cell: Value, clocks: Values) -> None:
    code.store(job.new_ticks + cell * 4, clocks[0])
    for kind, is_used in (F64, job.wide != 0), (F32, job.wide == 0):
        with code.when(is_used):
            for grid, scalar in zip((job.new_grid0, job.new_grid1), clocks[1:], strict=False):
                code.store(grid + cell * bytes_in(kind), scalar.to(kind))


@primitive(types.void)
def add_to_sums(code: Code, zero: Value, sums: Value, values: Value, count: Value) -> None:
    kind = F64 if zero.kind == F64 else F32

    def add(at: Value, length: int) -> None:
        more = _widened(code.load(values + at * bytes_in(zero.kind), zero.kind, length))
        total = sums + at * bytes_in(kind)
        code.store(total, code.load(total, kind, length) + more)

    for at in code.range(count & -WIDTH, WIDTH):
        add(at, WIDTH)
    for at in code.range(count & WIDTH - 1):
        add(at + (count & -WIDTH), 1)
