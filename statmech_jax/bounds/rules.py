"""The table of rules, by the name of a primitive or of a function with its own derivative rule.

An operation that picks one of several formulas, as `abs` does, gets the one that holds at the
centre. Whoever asks for a bound must know where that choice changes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from statmech_jax._jax.programs import apply
from statmech_jax.bounds import functions as fn
from statmech_jax.bounds.balls import (
    Ball,
    Form,
    Logarithm,
    Radius,
    natural_power,
    power,
    product,
    quotient,
    reduction,
    total,
)

Rule = Callable[..., Radius]
"""Of an equation and the balls of its operands."""

# fmt: off
MOVES = (
    "broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "dynamic_slice", "pad",
    "concatenate", "stack", "split", "unstack", "gather", "dynamic_update_slice", "scatter", "copy",
    "tile", "select_n", "stop_gradient", "name",
)
"""Each entry of their results is an entry of an operand."""

STEPS = (
    "lt", "le", "gt", "ge", "eq", "ne", "lt_to", "le_to", "eq_to", "is_finite", "sign", "floor",
    "ceil", "round", "argmax", "argmin", "bitcast_convert_type", "SearchSorted",
)
"""They are constant between their jumps."""
# fmt: on


def moved(eqn: JaxprEqn, *operands: Ball) -> list[Radius]:
    """The rule of `MOVES`, which may have several results."""

    def carry(part: Callable[[Ball], Array]) -> list[Array]:
        is_index = lambda a: not jnp.issubdtype(a.centre.dtype, jnp.inexact)
        return apply(eqn, *(a.centre if is_index(a) else part(a) for a in operands))

    def logarithm(i: int) -> Logarithm:
        return Logarithm(*(carry(lambda a, k=k: a.logarithm[k])[i] for k in range(3)))

    return [Radius(r, partial(logarithm, i)) for i, r in enumerate(carry(lambda a: a.radius))]


def _same_modulus(a: Ball) -> Radius:
    return Radius(a.radius, lambda: a.logarithm)


def _either(is_first: Array, a: Ball, b: Ball) -> Radius:
    pick = partial(jnp.where, is_first)
    logarithm = lambda: Logarithm(*map(pick, a.logarithm, b.logarithm))
    return Radius(pick(a.radius, b.radius), logarithm)


def _clamp(low: Ball, a: Ball, high: Ball) -> Radius:
    above = jnp.where(a.centre < low.centre, low.radius, a.radius)
    return Radius(jnp.where(a.centre > high.centre, high.radius, above))


def _extremum(eqn: JaxprEqn, a: Ball) -> Radius:
    axes = eqn.params["axes"]
    is_taken = a.centre == jnp.expand_dims(apply(eqn, a.centre)[0], axes)
    return Radius(jnp.where(is_taken, a.radius, 0).max(axes))


def _integer_pow(eqn: JaxprEqn, a: Ball) -> Radius:
    exponent = eqn.params["y"]
    if exponent == 0:
        return Radius(jnp.zeros_like(a.radius))
    return natural_power(a, exponent) if exponent > 0 else power(a, exponent)


def _dot(eqn: JaxprEqn, a: Ball, b: Ball) -> Radius:
    """A sum of products, with the axes in the order batch, a's, b's, contracted."""
    (sum_a, sum_b), (batch_a, batch_b) = eqn.params["dimension_numbers"]
    free_a = [i for i in range(a.centre.ndim) if i not in (*sum_a, *batch_a)]
    free_b = [i for i in range(b.centre.ndim) if i not in (*sum_b, *batch_b)]
    is_real = a.is_real or b.is_real
    ends = np.cumsum([len(batch_a), len(free_a), len(free_b), len(sum_a)]).tolist()

    def laid_out(ball: Ball, order: list[int], new: range) -> Ball:
        move = lambda part: jnp.expand_dims(part.transpose(order), new)
        logarithm = lambda: Logarithm(*map(move, ball.logarithm))
        return Ball(move(ball.centre), move(ball.radius), logarithm, ball.form)

    a = laid_out(a, [*batch_a, *free_a, *sum_a], range(ends[1], ends[2]))
    b = laid_out(b, [*batch_b, *free_b, *sum_b], range(ends[0], ends[1]))
    return reduction(
        Ball(a.centre * b.centre, *product(a, b), is_real=is_real), tuple(range(ends[2], ends[3]))
    )


def _reduce_prod(eqn: JaxprEqn, a: Ball) -> Radius:
    axes = eqn.params["axes"]
    rows = lambda part: jnp.moveaxis(part, axes, range(len(axes))).reshape(-1, *shape)
    shape = eqn.outvars[0].aval.shape  # type: ignore
    found = Ball.of(jnp.ones(shape))
    for factor in map(Ball, rows(a.centre), rows(a.radius)):
        found = Ball(found.centre * factor.centre, product(found, factor).radius)
    return Radius(found.radius, lambda: Logarithm(*(part.sum(axes) for part in a.logarithm)))


def _positive_linear(eqn: JaxprEqn, *operands: Ball) -> Radius:
    return Radius(moved(eqn, *operands)[0].radius)


def _plain(function: Callable[..., Radius]) -> Rule:
    return lambda eqn, *operands: function(*operands)


def _each(*names: str, rule: Any) -> dict[str, Rule]:
    return dict.fromkeys(names, _plain(rule))


LINEAR: dict[str, Rule] = {
    **_each("add", "add_any", rule=lambda *terms: total(terms)),
    **_each("sub", rule=lambda *terms: total(terms, (1, -1))),
    **_each("neg", "conj", "convert_element_type", rule=_same_modulus),
    **_each("complex", rule=lambda *parts: Radius(total(parts).radius)),
    **_each("real", "imag", rule=lambda a: Radius(a.radius)),
    "reduce_sum": lambda eqn, a: reduction(a, eqn.params["axes"]),
    "cumsum": _positive_linear,
    "scatter-add": _positive_linear,
}

CHOICES: dict[str, Rule] = {
    **_each("abs", rule=_same_modulus),
    **_each("max", rule=lambda a, b: _either(a.centre > b.centre, a, b)),
    **_each("min", rule=lambda a, b: _either(a.centre < b.centre, a, b)),
    **_each("clamp", rule=_clamp),
    **_each("rem", rule=lambda a, b: Radius(a.radius + abs(a.centre / b.centre) * b.radius)),
    "reduce_max": _extremum,
    "reduce_min": _extremum,
}
"""They are linear between their kinks."""

PRODUCTS: dict[str, Rule] = {
    **_each("mul", rule=product),
    **_each("div", rule=quotient),
    **_each("square", rule=lambda a: natural_power(a, 2)),
    "integer_pow": _integer_pow,
    "dot_general": _dot,
    "reduce_prod": _reduce_prod,
}

ODD: dict[str, Rule] = {
    **_each("sqrt", rule=lambda a: power(a, 1 / 2)),
    **_each("cbrt", rule=lambda a: power(a, 1 / 3)),
    **_each("expm1", rule=fn.expm1),
    **_each("log1p", rule=fn.log1p),
    **_each("sinh", rule=fn.sinh),
    **_each("tanh", rule=fn.tanh),
    **_each("sin", rule=fn.sin),
    **_each("tan", rule=fn.tan),
    **_each("atan", rule=fn.atan),
    **_each("asin", rule=fn.asin),
    **_each("asinh", rule=fn.asinh),
    **_each("atanh", rule=fn.atanh),
    **_each("erf", rule=fn.erf),
}
"""They vanish with their argument."""

RULES: dict[str, Rule] = {
    **LINEAR,
    **CHOICES,
    **PRODUCTS,
    **ODD,
    **_each("rsqrt", rule=lambda a: power(a, -1 / 2)),
    **_each("pow", rule=fn.real_power),
    **_each("exp", rule=fn.exp),
    **_each("exp2", rule=lambda a: fn.exp(a.scaled(math.log(2)))),
    **_each("log", rule=fn.log),
    **_each("cosh", rule=fn.cosh),
    **_each("cos", rule=fn.cos),
    **_each("acos", "acosh", rule=fn.asin),
    **_each("logistic", rule=fn.logistic),
    **_each("logaddexp", "_logaddexp", rule=fn.logaddexp),
    **_each("hypot", rule=fn.hypot),
    **_each("erfc", rule=fn.erfc),
    **_each("log_ndtr", "_log_ndtr", rule=lambda a: fn.log_tail(a.scaled(-1))),
    **_each("_tail", rule=fn.tail),
    **_each("_log_tail", rule=fn.log_tail),
    **_each("_erfcx", rule=fn.erfcx),
    **_each("_log2cosh", rule=fn.log2cosh),
    **_each("_log1p_square", rule=fn.log1p_square),
}

EXPONENTIALS = ("exp", "exp2", "expm1", "cosh", "sinh", "pow", "_erfcx")
WAVES = ("sin", "cos")
ALGEBRAIC = {*MOVES, *LINEAR, *CHOICES, *PRODUCTS, "sqrt", "rsqrt", "cbrt", "hypot"}

COMPLEX = {*MOVES, *LINEAR, *PRODUCTS, "exp"}
"""The rules that hold for a complex centre too."""


def form_of(name: str, eqn: JaxprEqn, operands: list[Ball]) -> Form:
    """That of an operation's result."""
    forms = [a.form for a in operands if not a.is_exact]
    form = max(forms)
    if name in MOVES or name in CHOICES or name in ("neg", "convert_element_type"):
        return form
    if name in LINEAR:
        return form if form is Form.AFFINE else Form.GENERAL
    if is_scaling(name, operands):
        return Form.GENERAL if name == "dot_general" and form > Form.AFFINE else form
    is_factor = name in ODD or name in ("mul", "square") or eqn.params.get("y", 0) > 0
    return max(form, Form.FACTORED) if is_factor else Form.GENERAL


def is_scaling(name: str, operands: list[Ball]) -> bool:
    """Whether it is a product or a quotient that is linear in the one operand that varies."""
    if name == "div":
        return operands[1].is_exact
    return name in ("mul", "dot_general") and any(a.is_exact for a in operands)


def divisor(name: str, eqn: JaxprEqn) -> int | None:
    """The operand at whose zero the operation is singular, if there is one."""
    is_singular = name in ("log", "sqrt", "rsqrt", "cbrt", "pow") or eqn.params.get("y", 0) < 0
    return 1 if name == "div" else 0 if is_singular else None
