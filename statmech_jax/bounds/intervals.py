"""Interval arithmetic on a traced program: the range of each value over a real box.

An interval holds the rounding too, and its outer ends may be infinite. Where the formula is defined
on a part of the box it is bounded on that part, and where it is defined nowhere the interval is
NaN. The interval of a condition says whether it surely holds, and whether it may. That of an
average is only an estimate.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from statmech_jax._jax.programs import (
    Program,
    apply,
    carried,
    is_call,
    label,
    scan_parts,
    subprograms,
    trace_program,
)
from statmech_jax.bounds.rules import MOVES
from statmech_jax.core.precision import EPS
from statmech_jax.core.refinement import AVERAGE

_ROUNDING = 2 * EPS  # of one operation
_HUGE, _TINY = 1e308, 1e-307  # what an overflow was at least, and an underflow at most


class Interval(NamedTuple):
    """The least and the greatest value of each entry of an array."""

    low: Any
    high: Any

    @staticmethod
    def of(value: Any) -> "Interval":
        """An interval as it is, or an exact value as an interval."""
        return value if isinstance(value, Interval) else Interval(value, value)

    @property
    def modulus(self) -> "Interval":
        """That of the absolute value."""
        nearest = jnp.maximum(jnp.maximum(self.low, -self.high), 0)
        return Interval(nearest, jnp.maximum(-self.low, self.high))


class NoRule(Exception):
    """An operation on an interval has no bound."""


Value = Any
"""An `Interval`, or an array that is the same all over the box."""
Rule = Callable[..., list[Interval]]
"""Of an equation and the intervals of its operands."""


def enclose(program: Program, arguments: Sequence[Value]) -> list[Value]:
    """The program's results. It fails closed, with `NoRule`."""
    return program.interpret(enclose_equation, arguments)


def enclose_equation(eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    """`enclose`, for one of its equations."""
    name = label(eqn)
    if not any(isinstance(a, Interval) for a in operands):
        return apply(eqn, *operands)
    if name == "scan":
        return _scan(eqn, operands)
    if name not in RULES and is_call(eqn):
        (body,) = subprograms(eqn).values()
        return enclose(body, operands)
    if name not in RULES or any(jnp.iscomplexobj(v.aval) for v in (*eqn.invars, *eqn.outvars)):  # type: ignore
        raise NoRule(name)
    found = RULES[name](eqn, *map(Interval.of, operands))
    return found if name in _EXACT else [*map(_rounded_outward, found)]


def _rounded_outward(a: Interval) -> Interval:
    if not _is_float(a.low):
        return a
    low, high = jnp.minimum(a.low, _HUGE), jnp.maximum(a.high, -_HUGE)
    return Interval(low - _ROUNDING * abs(low), high + _ROUNDING * abs(high))


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jnp.floating)


def _scan(eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    (body,) = subprograms(eqn).values()
    fixed, start, rows = scan_parts(eqn, operands)
    varies = carried(eqn, [isinstance(a, Interval) for a in operands])
    widened = lambda carry: [
        Interval.of(a) if v else a for a, v in zip(carry, varies, strict=False)
    ]

    def turn(carry: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        found = enclose(body, [*fixed, *carry, *row])
        return widened(found), found[len(carry) :]

    settings = {name: eqn.params[name] for name in ("length", "reverse")}
    last, stacked = lax.scan(turn, widened(start), rows, **settings)
    return [*last, *stacked]


def _increasing(eqn: JaxprEqn, *operands: Interval) -> list[Interval]:
    """Of an operation that grows with each operand."""
    return [*map(Interval, *(apply(eqn, *ends) for ends in zip(*operands, strict=True)))]


def _decreasing(eqn: JaxprEqn, *operands: Interval) -> list[Interval]:
    return [Interval(a.high, a.low) for a in _increasing(eqn, *operands)]


def _even(eqn: JaxprEqn, *operands: Interval) -> list[Interval]:
    return _increasing(eqn, *(a.modulus for a in operands))


def _difference(eqn: JaxprEqn, a: Interval, b: Interval) -> list[Interval]:
    """Of an operation that grows with `a` and falls with `b`."""
    return _increasing(eqn, a, Interval(b.high, b.low))


def _moved(eqn: JaxprEqn, *operands: Interval) -> list[Interval]:
    if any(a.low is not a.high and not _is_float(a.low) for a in operands[1:]):
        raise NoRule("an index that varies")
    return _increasing(eqn, *operands)


def _estimated(eqn: JaxprEqn, *operands: Interval) -> list[Interval]:
    """No bound, but the values at two corners. They say much of what a Gaussian has smoothed."""
    both = jax.vmap(partial(apply, eqn))(*(jnp.stack(a) for a in operands))
    return [Interval(jnp.nanmin(pair, 0), jnp.nanmax(pair, 0)) for pair in both]


def _composed(function: Callable[..., Any]) -> Rule:
    """For an operation that this `function` writes in simpler ones."""

    def rule(_: JaxprEqn, *operands: Interval) -> list[Interval]:
        return enclose(trace_program(function, *(a.low for a in operands))[0], operands)

    return rule


def _horner(x: Any, *coefficients: Any) -> Any:
    return reduce(lambda total, c: total * x + c, reversed(coefficients), jnp.zeros_like(x))


def _converted(eqn: JaxprEqn, a: Interval) -> list[Interval]:
    if jnp.issubdtype(eqn.params["new_dtype"], bool) and not jnp.issubdtype(a.low.dtype, bool):
        raise NoRule("a number as a condition")
    return _increasing(eqn, a)


def _within(lower: float, upper: float, rule: Rule = _increasing) -> Rule:
    """`rule`, for a function of its first operand that is defined between these ends."""

    def clipped(eqn: JaxprEqn, a: Interval, *others: Interval) -> list[Interval]:
        low = jnp.minimum(jnp.maximum(a.low, lower), a.high)
        return rule(eqn, Interval(low, jnp.maximum(jnp.minimum(a.high, upper), a.low)), *others)

    return clipped


def _positive(rule: Rule) -> Rule:
    """`rule`, for a function that is 0 only by underflow."""

    def lifted(eqn: JaxprEqn, a: Interval) -> list[Interval]:
        first, *others = rule(eqn, a)
        return [Interval(first.low, first.high + _TINY), *others]

    return lifted


def _hull(values: Sequence[Any]) -> Interval:
    return Interval(reduce(jnp.fmin, values), reduce(jnp.fmax, values))


def _ends(a: Interval) -> tuple[Any, ...]:
    return (a.low,) if a.low is a.high else a


def _turning_at(place: float) -> Rule:
    """For a function that is monotonic on both sides of one place, as its first derivative is."""

    def rule(eqn: JaxprEqn, a: Interval) -> list[Interval]:
        if len(eqn.outvars) > 2:
            raise NoRule("a higher derivative")
        values = (apply(eqn, x) for x in (*a, jnp.clip(place, *a)))
        return [*map(_hull, zip(*values, strict=True))]

    return rule


def _corners(eqn: JaxprEqn, *operands: Interval) -> list[Interval]:
    """Of an operation that is monotonic in each operand, whatever the others are."""
    return [_hull([apply(eqn, *corner)[0] for corner in product(*map(_ends, operands))])]


def _product(eqn: JaxprEqn, a: Interval, b: Interval) -> list[Interval]:
    if a is b:
        return _even(eqn, a, a)
    # An infinite end stands for a finite value, so its product with 0 is 0.
    times = lambda x, y: jnp.where((x == 0) | (y == 0), 0, x * y)
    values = [times(x, y) for x, y in product(_ends(a), _ends(b))]
    return [Interval(reduce(jnp.minimum, values), reduce(jnp.maximum, values))]


def reciprocal(a: Interval) -> Interval:
    """That of 1/a."""
    low = jnp.where((a.low < 0) & (a.high >= 0), -jnp.inf, 1 / a.high)
    return Interval(low, jnp.where((a.low <= 0) & (a.high > 0), jnp.inf, 1 / a.low))


def _quotient(eqn: JaxprEqn, a: Interval, b: Interval) -> list[Interval]:
    if not _is_float(a.low):
        raise NoRule("a quotient of integers")
    return _corners(eqn, a, b) if b.low is b.high else _product(eqn, a, reciprocal(b))


def _remainder(eqn: JaxprEqn, a: Interval, b: Interval) -> list[Interval]:
    """It has the sign of `a`, and grows with it between two multiples of `b`."""
    if b.low is not b.high or not _is_float(a.low):
        raise NoRule("a period that varies")
    ((low, high),), period = _increasing(eqn, a, b), abs(b.low)
    wraps = (a.high - a.low >= period) | (low > high)
    least, most = jnp.where(a.low < 0, -period, 0), jnp.where(a.high > 0, period, 0)
    return [Interval(jnp.where(wraps, least, low), jnp.where(wraps, most, high))]


def _integer_power(eqn: JaxprEqn, a: Interval) -> list[Interval]:
    exponent = eqn.params["y"]
    a = reciprocal(a if exponent % 2 else a.modulus) if exponent < 0 else a
    return [Interval(*(end ** abs(exponent) for end in (a if exponent % 2 else a.modulus)))]


def _power(eqn: JaxprEqn, a: Interval, b: Interval) -> list[Interval]:
    """Only a whole exponent has values left of 0."""
    bases = (*a, jnp.clip(0.0, *a), jnp.clip(-_TINY, *a))
    return [_hull([apply(eqn, x, y)[0] for x, y in product(bases, _ends(b))])]


def _dot(eqn: JaxprEqn, a: Interval, b: Interval) -> list[Interval]:
    """Each factor is the difference of two parts that are not negative."""
    if a is b and not eqn.outvars[0].aval.shape and jnp.ndim(a.low) == 1:  # type: ignore
        return _even(eqn, a, a)
    above = lambda x: Interval(*(jnp.clip(end, 0, _HUGE) for end in x))
    parts = lambda x: (above(x), above(Interval(-x.high, -x.low)))
    terms = (_increasing(eqn, x, y)[0] for x, y in product(parts(a), parts(b)))
    both, first, second, neither = map(_rounded_outward, terms)
    low = (both.low + neither.low) - (first.high + second.high)
    return [Interval(low, (both.high + neither.high) - (first.low + second.low))]


def _wave(crest: float) -> Rule:
    def rule(eqn: JaxprEqn, a: Interval) -> list[Interval]:
        turns = lambda x, place: jnp.floor((x - place) / (2 * math.pi))
        holds = lambda place: turns(a.high, place) > turns(a.low, place)
        ((low, high),) = _corners(eqn, a)
        return [
            Interval(jnp.where(holds(crest + math.pi), -1, low), jnp.where(holds(crest), 1, high))
        ]

    return rule


def _equal(eqn: JaxprEqn, a: Interval, b: Interval) -> list[Interval]:
    surely, may = (a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (b.low <= a.high)
    if a is b:  # the test for NaN
        surely = may
    return [Interval(surely, may) if eqn.primitive.name == "eq" else Interval(~may, ~surely)]


def _selected(eqn: JaxprEqn, which: Interval, *cases: Interval) -> list[Interval]:
    if len(cases) > 2 and which.low is not which.high:
        raise NoRule("an index that varies")
    ones, others = (_increasing(eqn, Interval.of(end), *cases)[0] for end in which)
    least, most = (jnp.fmin, jnp.fmax) if _is_float(ones.low) else (jnp.minimum, jnp.maximum)
    return [Interval(least(ones.low, others.low), most(ones.high, others.high))]


def _logical(rule: Rule) -> Rule:
    def of_conditions(eqn: JaxprEqn, *operands: Interval) -> list[Interval]:
        if not jnp.issubdtype(jnp.result_type(operands[0].low), bool):
            raise NoRule("the bits of an integer")
        return rule(eqn, *operands)

    return of_conditions


def _each(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_EXACT: dict[str, Rule] = {
    **dict.fromkeys(MOVES, _moved),
    **_each(_increasing, "max min clamp reduce_max reduce_min floor ceil round sign"),
    **_each(_difference, "gt ge"),
    **_each(lambda eqn, a, b: _increasing(eqn, Interval(a.high, a.low), b), "lt le"),
    **_each(_equal, "eq ne"),
    **_each(_logical(_increasing), "and or reduce_and reduce_or"),
    "not": _logical(_decreasing),
    "is_finite": lambda eqn, a: [Interval(a.low <= a.high, a.low <= a.high)],
    "convert_element_type": _converted,
    "select_n": _selected,
    "neg": _decreasing,
    "abs": _even,
    "rem": _remainder,
}

RULES: dict[str, Rule] = {
    **_EXACT,
    **_each(_increasing, "add add_any reduce_sum cumsum logaddexp _logaddexp log_ndtr _log_ndtr"),
    **_each(_increasing, "expm1 sinh tanh asinh atan erf cbrt"),
    **_each(_positive(_increasing), "exp exp2 logistic"),
    **_each(_even, "square cosh hypot"),
    **_each(_within(0, math.inf), "log sqrt"),
    **_each(_within(-1, 1), "asin atanh"),
    **_each(_turning_at(0.0), "_log2cosh _log_tail _erfcx"),
    "_tail": _positive(_turning_at(0.0)),
    "_xlogx": _within(0, math.inf, _turning_at(1 / math.e)),
    "erfc": _positive(_decreasing),
    "log1p": _within(-1, math.inf),
    "acosh": _within(1, math.inf),
    "acos": _within(-1, 1, _decreasing),
    "rsqrt": _within(0, math.inf, _decreasing),
    "sin": _wave(math.pi / 2),
    "cos": _wave(0),
    "sub": _difference,
    "mul": _product,
    "div": _quotient,
    "integer_pow": _integer_power,
    "pow": _power,
    "dot_general": _dot,
    "scatter-add": _moved,
    "exp_neg_sq": _positive(_turning_at(0.0)),
    "one_minus_square": _composed(lambda x: 1 - x**2),
    "polynomial": _composed(_horner),
    AVERAGE: _estimated,
}
"""By the name of a primitive, or of a function with its own derivative rule."""
