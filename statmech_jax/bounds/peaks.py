"""Where a program can have a narrow peak, and whether one lies between some samples of it.

A peak that is slight beside the result is not slight in the value that makes it. So every value
that the program computes on the way is watched, in interval arithmetic.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax._jax.programs import Program, is_call, is_within, label, scan_parts, subprograms
from statmech_jax.bounds.intervals import (
    RULES,
    Interval,
    NoRule,
    Value,
    enclose_equation,
    reciprocal,
)
from statmech_jax.core.refinement import AVERAGE

# The operations of which narrow peaks and steps are made. Nearly every model has one of the last.
# A "bell" is a power or the logarithm of a square that is lifted off zero, as a Lorentzian is.
NARROWEST = ("exp", "exp2", "expm1", "cosh", "sin", "cos", "tanh", "logistic", "atan", "bell")
PEAKED = (*NARROWEST, "erf", "erfc", "_tail", "reciprocal", "pow", "rsqrt", "select_n")
LARGEST = 64  # entries of an array that is watched
_UNPEAKED = "statmech_jax_without_peaks"

UNWATCHED: Any = object()
"""A value that is not followed, and nor is anything that is made of it."""


class _Form(IntEnum):
    """How a value depends on what varies. A `VALLEY` is a `SQUARE` plus a constant."""

    CONSTANT, ANY, SQUARE, VALLEY = range(4)


# The operations that make a bell of an operand of this form.
_BELLS = {"log1p": _Form.SQUARE} | dict.fromkeys(
    ("reciprocal", "rsqrt", "pow", "log"), _Form.VALLEY
)


@contextmanager
def without_peaks() -> Iterator[None]:
    """A block whose results have no narrow peak, barrier or jump, so that nothing need watch it.

    `sm.evolve` bounds each value of the rates along each step, which is dear for a large formula.
    """
    with jax.named_scope(_UNPEAKED):
        yield


def is_unpeaked(eqn: JaxprEqn) -> bool:
    """Whether it was traced `without_peaks`."""
    return is_within(eqn, _UNPEAKED)


def peaked_operations(
    program: Program, varies: list[bool], among: Sequence[str] = PEAKED
) -> set[str]:
    """Those `among` some operations that act on what varies, outside of any average."""
    found, constant = set(), lambda _: _Form.CONSTANT

    def step(eqn: JaxprEqn, operands: list[_Form]) -> list[_Form]:
        name = label(eqn)
        if name not in RULES and (name == "scan" or is_call(eqn)):
            (body,) = subprograms(eqn).values()
            return body.interpret(step, operands, constant)
        if (name == "div" and operands[1]) or eqn.params.get("y", 0) < 0:
            name, operands = "reciprocal", operands[-1:]
        if name in _BELLS and operands[0] >= _BELLS[name]:
            name = "bell"
        found.update({name} if any(operands) and name in among else ())
        return [_form_of(name, operands)] * len(eqn.outvars)

    program.interpret(step, [_Form(flag) for flag in varies], constant)
    return found


def _form_of(name: str, operands: list[_Form]) -> _Form:
    if not any(operands):
        return _Form.CONSTANT
    if name in (*PEAKED, "log", AVERAGE):
        return _Form.ANY
    is_product = name in ("mul", "dot_general") and all(operands)
    if is_product or name in ("square", "abs", "integer_pow"):
        return max(_Form.SQUARE, *operands)
    is_lifted = name in ("add", "sub") and not all(operands) and _Form.SQUARE in operands
    return _Form.VALLEY if is_lifted else max(operands)


def inner_ranges(program: Program, arguments: Sequence[Value]) -> Interval:
    """Those of the values on the way, in one vector. A loop shows those of its first turn."""
    found = [Interval(jnp.zeros(1), jnp.zeros(1))]

    def step(eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, unwatched = label(eqn), [UNWATCHED] * len(eqn.outvars)
        if name not in RULES and is_call(eqn):
            (body,) = subprograms(eqn).values()
            return body.interpret(step, operands)
        if name in ("scan", "while") and eqn.params.get("length", 1):
            body, given = _first_turn(eqn, operands)
            body.interpret(step, given)
        if name == AVERAGE or any(a is UNWATCHED for a in operands):
            return unwatched
        try:
            results = enclose_equation(eqn, operands)
        except NoRule:
            return unwatched
        intervals = [a for a in results if isinstance(a, Interval)]
        if name == "div" and isinstance(operands[1], Interval):  # a numerator may blur its peak
            intervals.append(reciprocal(operands[1]))
        if any(math.prod(jnp.shape(a.low)) > LARGEST for a in intervals):
            return unwatched
        found.extend(intervals)
        return results

    program.interpret(step, arguments)
    joined = lambda ends: jnp.concatenate([jnp.ravel(end).astype(float) for end in ends])
    return Interval(*map(joined, zip(*found, strict=True)))


def _first_turn(loop: JaxprEqn, operands: list[Value]) -> tuple[Program, list[Value]]:
    """The body of a loop, and its arguments."""
    if label(loop) == "while":
        return subprograms(loop)["body_jaxpr", 0], operands[loop.params["cond_nconsts"] :]
    (body,), (fixed, start, rows) = subprograms(loop).values(), scan_parts(loop, operands)
    first = jax.tree.map(lambda a: a if a is UNWATCHED else a[0], rows)
    return body, [*fixed, *start, *first]


def overshoot(ranges: Interval, seen: Interval) -> Array:
    """How far each range reaches beyond the one that samples have `seen`."""
    return namespace(ranges).maximum(ranges.high - seen.high, seen.low - ranges.low)
