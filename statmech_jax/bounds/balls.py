"""Ball arithmetic: a centre, and a radius that holds the value's continuation over a complex disc.

A finite radius also proves that the value is analytic there. The centre of a result is whatever
the program computes, so each function here gives only the `Radius`.

A sum of positive terms of very different sizes, as in ln(eᵃ + eᵇ), soon has a ball around zero. So
a value also has a ball for its logarithm, which is traced only if something asks for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from statmech_jax.core.precision import EPS


class Logarithm(NamedTuple):
    """What is known of ln v. It stays finite where v overflows or underflows.

    Attributes:
        centre: ln |v| at the centre.
        radius: How far ln v can be from its value there. It is infinite if v may vanish.
        most: An upper bound of ln |v|.
    """

    centre: Array
    radius: Array
    most: Array


class Radius(NamedTuple):
    """What a rule finds: the radius, and perhaps more about the logarithm than that implies."""

    radius: Array
    logarithm: Callable[[], Logarithm] | None = None


class Form(IntEnum):
    """What the program alone shows of how a value depends on the disc's variable."""

    CONSTANT = 0
    AFFINE = 1
    FACTORED = 2  # a product of affine forms, or of functions of them that vanish only with them
    GENERAL = 3


@dataclass(frozen=True, eq=False)
class Ball:
    """An array over a disc. A radius of NaN is no bound, like an infinite one.

    Attributes:
        depth: How many nonlinear functions lie one inside another behind it.
        grows: Whether it may grow exponentially.
        oscillates: Whether it may do so off the real axis, as a wave does.
        is_real: Whether only the real points of the disc are asked for.
    """

    centre: Array
    radius: Array
    known_logarithm: Callable[[], Logarithm] | None = None
    form: Form = Form.GENERAL
    depth: int = 0
    grows: bool = False
    is_real: bool = False
    oscillates: bool = False

    @staticmethod
    def of(value: Any) -> "Ball":
        """A ball as it is, or an exact value as a ball."""
        if isinstance(value, Ball):
            return value
        return Ball(jnp.asarray(value), jnp.zeros(jnp.shape(value)), form=Form.CONSTANT)

    @property
    def is_exact(self) -> bool:
        """Whether it is the same all over the disc."""
        return self.form is Form.CONSTANT

    @cached_property
    def most(self) -> Array:
        """An upper bound of the modulus."""
        return abs(self.centre) + self.radius

    @cached_property
    def logarithm(self) -> Logarithm:
        """The better of what the radius implies and what its rule knew."""
        centre = jnp.log(abs(self.centre))
        if self.is_exact:
            return Logarithm(centre, self.radius, centre)
        share = jnp.where(self.radius == 0, 0, self.radius / abs(self.centre))
        radius = jnp.where(share < 1, -jnp.log1p(-share), jnp.inf)
        most = jnp.log(self.most + _UNDERFLOW)
        if self.known_logarithm is None:
            return Logarithm(centre, radius, most)
        known = self.known_logarithm()
        radius = jnp.fmin(jnp.where(self.centre == 0, jnp.inf, radius), known.radius + EPS / 2)
        return Logarithm(known.centre, radius, jnp.fmin(most, known.most))

    def scaled(self, factor: Any) -> "Ball":
        """The ball of `factor` times the value."""
        return Ball(factor * self.centre, abs(factor) * self.radius)


_UNDERFLOW = 1e-307  # what a 0 may have been


def exponential(centre: Array, radius: Array) -> Radius:
    """Of exp(v), where v has this centre and radius."""
    # The quotient is a cheap bound of 1 - exp(-radius).
    found = jnp.exp(centre + radius) * (radius / (1 + radius / 2))
    return Radius(found, lambda: Logarithm(centre, radius, centre + radius))


def product(a: Ball, b: Ball) -> Radius:
    """Of a b."""
    if a.is_exact or b.is_exact:
        radius = abs(a.centre) * b.radius if a.is_exact else abs(b.centre) * a.radius
    else:
        radius = abs(a.centre) * b.radius + b.most * a.radius
        if a.oscillates or b.oscillates:  # a wave may overflow where its envelope underflows
            most = jnp.exp(a.logarithm.most + b.logarithm.most)
            radius = jnp.fmin(radius, abs(a.centre * b.centre) + most)
    return Radius(radius, lambda: Logarithm(*map(jnp.add, a.logarithm, b.logarithm)))


def power(a: Ball, exponent: Any) -> Radius:
    """Of a constant power, where `a` does not vanish or stays at zero."""
    centre, radius, _ = a.logarithm
    found = exponential(exponent * centre, abs(exponent) * radius)
    return found._replace(radius=jnp.where(radius == 0, 0, found.radius))


def natural_power(a: Ball, exponent: Any) -> Radius:
    """Of a power that is a positive integer."""

    def logarithm() -> Logarithm:
        return Logarithm(*(exponent * part for part in a.logarithm))

    return Radius(exponent * a.most ** (exponent - 1) * a.radius, logarithm)


def quotient(a: Ball, b: Ball) -> Radius:
    """Of a / b."""
    if b.is_exact:
        return product(a, Ball.of(1 / b.centre))
    return product(a, Ball(1 / b.centre, *power(b, -1)))


def total(terms: Sequence[Ball], signs: Sequence[int] = (1, 1)) -> Radius:
    """Of a sum or a difference."""

    def logarithm() -> Logarithm:
        stack = lambda *parts: jnp.stack(jnp.broadcast_arrays(*parts))
        centres = stack(*(s * t.centre for s, t in zip(signs, terms, strict=True)))
        each = Logarithm(*map(stack, *(t.logarithm for t in terms)))
        return _of_sum(centres, each, (0,), any(t.is_real for t in terms))

    first, *others = (term.radius for term in terms if not term.is_exact)
    return Radius(sum(others, first), logarithm)


def reduction(a: Ball, axes: tuple[int, ...]) -> Radius:
    """Of the sum along some axes."""
    return Radius(a.radius.sum(axes), lambda: _of_sum(a.centre, a.logarithm, axes, a.is_real))


def _of_sum(centres: Array, terms: Logarithm, axes: tuple[int, ...], is_real: bool) -> Logarithm:
    """A sum is its leading term times 1 + t, which does not vanish as long as |t| < 1."""
    least = jnp.nan_to_num(terms.centre - terms.radius, nan=-jnp.inf, neginf=-jnp.inf)
    lead = least.max(axes, keepdims=True)
    leads = least == lead
    rest = jnp.where(leads, 0, jnp.exp(terms.most - lead)).sum(axes)
    spread = jnp.where(leads, terms.radius, 0).sum(axes) - 2 * jnp.log1p(-rest)
    top = terms.centre.max(axes, keepdims=True)
    # A term that has underflowed keeps its sign.
    signs = centres / abs(centres) if jnp.iscomplexobj(centres) else jnp.copysign(1, centres)
    shares = jnp.where(terms.centre == top, 1, jnp.exp(terms.centre - top))
    centre = top.squeeze(axes) + jnp.log(abs((signs * shares).sum(axes)))
    most = terms.most.max(axes) + jnp.log(centres.size / max(centre.size, 1))
    spread = jnp.where((leads.sum(axes) == 1) & (rest < 1), spread, jnp.inf)
    if is_real and not jnp.iscomplexobj(centres):  # terms of one sign cannot cancel there
        is_alike = signs.min(axes) == signs.max(axes)
        spread = jnp.fmin(spread, jnp.where(is_alike, terms.radius.max(axes), jnp.inf))
    return Logarithm(centre, spread, most)
