"""Runs a traced program on balls, through its calls, branches and loops.

It fails closed: the result of an operation that has no rule has no bound. A caller who can sample
the program may give an `Estimate` for those, and then also gets one wherever the rules are useless:

- at a pole that may be removable, as in sinh(x)/x;
- in a divisor so involved that its ball would hold a zero which is not there;
- in an iteration, at each step of which ball arithmetic would double the radius.

Each turn of a loop is still bounded, so a peak that is made inside one shows in its estimate.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from statmech_jax._jax.programs import (
    Program,
    apply,
    carried,
    is_call,
    is_within,
    label,
    scan_parts,
    subprograms,
)
from statmech_jax.bounds.balls import Ball, Form, Radius
from statmech_jax.bounds.rules import (
    ALGEBRAIC,
    CHOICES,
    COMPLEX,
    EXPONENTIALS,
    LINEAR,
    MOVES,
    RULES,
    STEPS,
    WAVES,
    divisor,
    form_of,
    is_scaling,
    moved,
)
from statmech_jax.core.precision import EPS

DEEPEST = 12  # nonlinear functions one inside another, beyond which a formula is an iteration
DEEPEST_DIVISOR = 2  # and in the argument of a function that is singular at zero
LONGEST_TURN = 1000  # operations; a `while` loop with more is a solver, and is only estimated
_VOUCHED = "statmech_jax_vouched_for"

Value = Any
"""A `Ball`, or an array that is the same all over the disc."""


class Gap(Enum):
    """Why a result is estimated."""

    NO_RULE = auto()
    POLE = auto()
    ITERATION = auto()
    SMOOTH = auto()  # see `vouched_for`


Estimate = Callable[[Gap, JaxprEqn, Sequence[Ball], Sequence[Array]], list[Ball]]
"""The balls of an equation's results, from the balls that they come from and their centres."""


def bound(
    program: Program, arguments: Sequence[Value], estimate: Estimate | None = None
) -> list[Value]:
    """The program's results. Their radii hold its rounding too, at one float for each operation."""
    is_real = any(isinstance(a, Ball) and a.is_real for a in arguments)
    return _Interpreter(estimate, is_real).run(program, arguments)


def vouched_for() -> AbstractContextManager[Any]:
    """A block that is not read, also in its derivatives: its author knows where it is smooth."""
    return jax.named_scope(_VOUCHED)


def centre_of(value: Value) -> Array:
    """That of a ball, or the exact value."""
    return value.centre if isinstance(value, Ball) else value


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


@dataclass(frozen=True)
class _Interpreter:
    estimate: Estimate | None
    is_real: bool

    def run(self, program: Program, arguments: Sequence[Value]) -> list[Value]:
        return program.interpret(self.step, arguments)

    def step(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, centres = label(eqn), list(map(centre_of, operands))
        if any(isinstance(a, Ball) and not _is_inexact(a.centre) for a in operands):
            return self.unbounded(Gap.NO_RULE, eqn, [], apply(eqn, *centres))
        truncates = name == "convert_element_type" and not _is_inexact(eqn.outvars[0].aval)
        if name in STEPS or truncates or not any(isinstance(a, Ball) for a in operands):
            return apply(eqn, *centres)
        if is_within(eqn, _VOUCHED):
            return self.unbounded(Gap.SMOOTH, eqn, [*map(Ball.of, operands)], apply(eqn, *centres))
        if name == "cond":
            return self.branches(eqn, *operands)
        if name == "scan":
            return self.scan(eqn, operands)
        if name == "while" and self.estimate:
            sources = [*map(Ball.of, (*operands, *self.turns(eqn, operands)))]
            return self.unbounded(Gap.NO_RULE, eqn, sources, apply(eqn, *centres))
        if is_call(eqn) and name not in RULES and name != "_witnessed":
            (inner,) = subprograms(eqn).values()
            return self.run(inner, operands)
        return self.by_rule(name, eqn, list(map(Ball.of, operands)), apply(eqn, *centres))

    def by_rule(
        self, name: str, eqn: JaxprEqn, operands: list[Ball], results: list[Array]
    ) -> list[Value]:
        is_complex = any(jnp.iscomplexobj(a.centre) for a in operands)
        if (name not in RULES and name not in MOVES) or (is_complex and name not in COMPLEX):
            return self.unbounded(Gap.NO_RULE, eqn, operands, results)
        form = form_of(name, eqn, operands)
        is_linear = name in (*MOVES, *LINEAR, *CHOICES) or is_scaling(name, operands)
        depth = max(a.depth for a in operands) + (not is_linear)
        grows = name in EXPONENTIALS or (name in ALGEBRAIC and any(a.grows for a in operands))
        oscillates = name in WAVES or (name in ALGEBRAIC and any(a.oscillates for a in operands))
        # Of a low polynomial, the radius tells nearly as much as the logarithm would.
        is_polynomial = name in ALGEBRAIC and divisor(name, eqn) is None
        is_polynomial &= eqn.params.get("y", 0) <= 2
        is_polynomial &= all(a.known_logarithm is None for a in operands)

        def ball(centre: Array, found: Radius) -> Ball:
            rounding = 0 if name in MOVES else EPS / 2 * abs(centre)
            radius = jnp.broadcast_to(found.radius + rounding, centre.shape)
            logarithm = None if is_polynomial else found.logarithm
            return Ball(centre, radius, logarithm, form, depth, grows, self.is_real, oscillates)

        if name in MOVES:
            return list(map(ball, results, moved(eqn, *operands)))
        if self.estimate and (at := divisor(name, eqn)) is not None:
            a = operands[at]
            if name in ("div", "integer_pow") and a.form in (Form.AFFINE, Form.FACTORED):
                return [replace(self.unbounded(Gap.POLE, eqn, operands, results)[0], grows=grows)]
            if a.depth > DEEPEST_DIVISOR and a.form is Form.GENERAL:
                (operands[at],) = self.unbounded(Gap.POLE, eqn, [a], [a.centre])
        first = ball(results[0], RULES[name](eqn, *operands))
        if self.estimate and depth > DEEPEST:
            return self.unbounded(Gap.ITERATION, eqn, [first], results)
        # The derivatives of a special function come with it, and have its singularities.
        return [first, *self.unbounded(Gap.POLE, eqn, [first], results[1:])]

    def unbounded(
        self, gap: Gap, eqn: JaxprEqn, sources: list[Ball], results: list[Array]
    ) -> list[Value]:
        floats = [r for r in results if _is_inexact(r)]
        if self.estimate and results:
            balls = iter(self.estimate(gap, eqn, sources, floats))
        else:
            balls = (Ball(r, jnp.full(r.shape, jnp.inf)) for r in floats)
        # An integer may take any value too, and so may whatever is computed from it.
        unknown = lambda r: r if self.estimate else Ball(r, jnp.full(r.shape, jnp.inf))
        return [next(balls) if _is_inexact(r) else unknown(r) for r in results]

    def branches(self, eqn: JaxprEqn, index: Value, *operands: Value) -> list[Value]:
        def pick(*cases: Value) -> Value:
            centre = lax.select_n(index, *map(centre_of, cases))
            if not any(isinstance(case, Ball) for case in cases):
                return centre
            radius = lax.select_n(index, *(Ball.of(case).radius for case in cases))
            return Ball(centre, radius, grows=any(Ball.of(case).grows for case in cases))

        return list(map(pick, *(self.run(b, operands) for b in subprograms(eqn).values())))

    def scan(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        (body,) = subprograms(eqn).values()
        fixed, start, rows = scan_parts(eqn, operands)
        # A carry is a ball in all turns if it is one in any.
        varies = carried(eqn, [isinstance(a, Ball) for a in operands])
        start = [
            Ball.of(a) if isinstance(a, Ball) or (v and _is_inexact(jnp.asarray(a))) else a
            for a, v in zip(start, varies, strict=True)
        ]

        def turn(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            given = [*map(_afresh, fixed), *map(_unpacked, carry), *map(_unpacked, row)]
            found = self.run(body, given)
            kept = zip(found, carry, strict=False)
            passed = [self.passed_on(eqn, new, isinstance(old, tuple)) for new, old in kept]
            return list(map(_packed, passed)), list(map(_packed, found[len(carry) :]))

        last, stacked = lax.scan(
            turn,
            list(map(_packed, start)),
            list(map(_packed, rows)),
            length=eqn.params["length"],
            reverse=eqn.params["reverse"],
        )
        return list(map(_unpacked, (*last, *stacked)))

    def turns(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        """The last carry of a `while` loop, for as many turns as it takes at the centre."""
        test, body = (subprograms(eqn)[part, 0] for part in ("cond_jaxpr", "body_jaxpr"))
        if len([*body.walk()]) > LONGEST_TURN:
            return []
        limits, rest = operands[: (n := eqn.params["cond_nconsts"])], operands[n:]
        fixed, start = rest[: (n := eqn.params["body_nconsts"])], rest[n:]

        def turn(carry: list[Any]) -> list[Any]:
            found = self.run(body, [*map(_afresh, fixed), *map(_unpacked, carry)])
            kept = zip(found, carry, strict=True)
            return [_packed(self.passed_on(eqn, new, isinstance(old, tuple))) for new, old in kept]

        goes_on = lambda carry: test(*map(centre_of, (*limits, *map(_unpacked, carry))))[0]
        first = [
            _packed(Ball.of(a) if _is_inexact(jnp.asarray(centre_of(a))) else a) for a in start
        ]
        return [*map(_unpacked, lax.while_loop(goes_on, turn, first))]

    def passed_on(self, eqn: JaxprEqn, value: Value, is_ball: bool) -> Value:
        if not is_ball:
            return centre_of(value)
        ball = Ball.of(value)
        if self.estimate and ball.depth:
            return self.unbounded(Gap.ITERATION, eqn, [ball], [ball.centre])[0]
        return ball


def _packed(value: Value) -> Any:
    return (value.centre, value.radius) if isinstance(value, Ball) else value


def _unpacked(value: Any) -> Value:
    return Ball(*value, grows=True) if isinstance(value, tuple) else value


def _afresh(value: Value) -> Value:
    """A ball for the inside of a loop, where it must not cache anything for the outside."""
    return replace(value, known_logarithm=None) if isinstance(value, Ball) else value
