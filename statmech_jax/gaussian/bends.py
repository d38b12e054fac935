"""Restates the smooth switches of an integrand so that they mark its narrow features cheaply.

The zero of a straight switch has a closed form, while a curved one needs a search, which takes
as long to compile as the average itself. Most curved ones mark nothing new, or are parabolas.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Var

from statmech_jax._jax.programs import Program
from statmech_jax.gaussian.switches import LINEAR, SMOOTH, Kind, Switch, bends_at_zero

_MILD_POWER = 8  # a higher one can make a narrow peak of a wide one
_Value = Callable[[Sequence[Any]], Array]


def with_plain_bends(program: Program, switches: Sequence[Switch]) -> Iterator[Switch]:
    """The switches of a program whose last argument is a scalar x, with its bends restated."""
    x = len(program.invars) - 1
    degrees = _degrees(program)
    centred, sharpened = _centred(program, degrees), _sharpened(program)
    for s in switches:
        eqn = s.equation
        if s.kind not in SMOOTH or x not in s.inputs:
            yield s
            if s.kind in (Kind.KINK, Kind.JUMP) and 1 < max(_read(degrees, eqn)) < np.inf:
                yield replace(s, kind=Kind.BEND, value=_slope(s.value))  # between two close flips
            continue
        operand = eqn.invars[0] if bends_at_zero(eqn) else None
        operand = operand if isinstance(operand, Var) else None
        if operand in centred or (_mild_power(eqn) and eqn.outvars[0] not in sharpened):
            continue
        if x not in s.curved:
            yield s
        elif operand is not None and degrees[operand] <= 2:
            yield replace(s, kind=Kind.BEND, curved=s.curved - {x}, value=_landmarks(s.value))
        else:
            yield s
            if s.kind is Kind.EXPONENT:  # the top of a peak, however it is written
                yield replace(s, kind=Kind.BEND, value=_slope(s.value))


def _slope(value: _Value) -> _Value:
    def slope(args: Sequence[Any]) -> Array:
        *closed, x = args
        return jax.jvp(lambda x: value((*closed, x)), (x,), (jnp.ones_like(x),))[1]

    return slope


def _landmarks(parabola: _Value) -> _Value:
    """The distances of x from the vertex of a parabola and from its roots, which may be NaN."""

    def distances(args: Sequence[Any]) -> Array:
        slope, curvature = _slope(parabola), _slope(_slope(parabola))
        at_zero = (*args[:-1], jnp.zeros(()))
        a, b, c = curvature(at_zero) / 2, slope(at_zero), parabola(at_zero)
        q = -(b + jnp.where(b < 0, -1, 1) * jnp.sqrt(b * b - 4 * a * c)) / 2
        return args[-1] - jnp.stack([-b / (2 * a), q / a, c / q])

    return distances


def _mild_power(eqn: JaxprEqn) -> int:
    """The exponent of a small positive power, and 0 for any other operation."""
    power = {"square": 2, "integer_pow": eqn.params.get("y")}.get(eqn.primitive.name) or 0
    return power if 0 < power <= _MILD_POWER else 0


def degree_of(eqn: JaxprEqn, each: list[float]) -> float:
    """The degree of a result from those of its operands: infinite unless it is a polynomial."""
    name = eqn.primitive.name
    if name in ("mul", "dot_general"):
        return sum(each)
    if name in LINEAR and not (name == "div" and each[1]):
        return max(each)
    return each[0] * _mild_power(eqn) if _mild_power(eqn) else np.inf


def _degrees(program: Program) -> dict[Var, float]:
    """The degree in x of each value."""
    degrees: dict[Var, float] = defaultdict(float, {program.invars[-1]: 1})
    for eqn in program.eqns:
        if any(each := _read(degrees, eqn)):
            degrees.update(dict.fromkeys(eqn.outvars, degree_of(eqn, each)))
    return degrees


def _centred(program: Program, degrees: dict[Var, float]) -> set[Var]:
    """The values with no zero and no extremum but on a straight bend, such as -k tanh(x - c)²."""
    centred = set[Var]()
    for eqn in program.eqns:
        name, each = eqn.primitive.name, _read(degrees, eqn)
        varying = [v for v, degree in zip(eqn.invars, each, strict=True) if degree]
        if len(varying) != 1:
            continue
        bends = bends_at_zero(eqn) and each[0] > 0
        keeps_centre = bends or name in ("mul", "div", "neg", "sqrt")
        if (bends and each[0] == 1) or (keeps_centre and varying[0] in centred):
            centred.update(eqn.outvars)
    return centred


def _sharpened(program: Program) -> set[Var]:
    """The values that go through more than sums and products, and so may shape a narrow feature."""
    sharpened = set[Var]()
    for eqn in reversed(program.eqns):
        name = eqn.primitive.name
        mild = (name in LINEAR or _mild_power(eqn)) and sharpened.isdisjoint(eqn.outvars)
        denominators = eqn.invars[1:] if name == "div" else []
        sharpened.update(v for v in (denominators if mild else eqn.invars) if isinstance(v, Var))
    return sharpened


def _read(degrees: dict[Var, float], eqn: JaxprEqn) -> list[float]:
    return [degrees[v] if isinstance(v, Var) else 0 for v in eqn.invars]
