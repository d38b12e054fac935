"""A user's function of x, traced once, with the values that it closes over made explicit."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from statmech_jax._jax.arrays import is_traced
from statmech_jax._jax.hoisting import hoisted
from statmech_jax._jax.lifting import lift_constants
from statmech_jax._jax.programs import trace_program
from statmech_jax.core.advice import explained
from statmech_jax.core.solution import ConvergenceWarning
from statmech_jax.gaussian.bends import with_plain_bends
from statmech_jax.gaussian.damping import Damped, damped
from statmech_jax.gaussian.switches import LOOPED, Kind, Switch, find_switches

Closed = tuple[Any, ...]  # arrays of JAX or of NumPy
"""The constants of an integrand and the traced values that it closes over, as real vectors."""

Function = Callable[[Array, Closed], Array]
_Record = TypeVar("_Record")

SHARP = (Kind.KINK, Kind.JUMP, Kind.STAIRS)
REACH = 37.5  # in standard deviations; the density underflows beyond
_DAMPED_REACH = 52.0  # past the whole bulk of any exp(b x) whose average is finite in float64
_UNDAMPED = 12.5  # up to here, which holds the trapezoid rules, a function is taken as written


def density(z: Array, damping: ArrayLike = 0.0) -> Array:
    """The standard normal density, times exp(damping)."""
    return jnp.exp(damping - z * z / 2) / math.sqrt(2 * math.pi)


@dataclass(frozen=True, eq=False)
class Integrand:
    """A pure function of `(x, closed)`.

    Attributes:
        function: Its outputs, joined in one vector.
        unflatten: Turns such a vector back into what the user's function returns.
        switches: Where it may be rough. Their arguments are `(*closed, x)`.
        arity: The length of `closed`.
        adaptive_from: The level from which the default rule takes adaptive panels, or `None` if
            this trace serves only lower ones.
        damped_form: Its program for places far out, if it has exponentials that could overflow.
    """

    function: Function
    unflatten: Callable[[Array], Any]
    switches: Sequence[Switch]
    arity: int
    adaptive_from: int | None = None
    damped_form: Damped | None = None

    @property
    def is_damped(self) -> bool:
        """Whether it takes a part of the density's exponent."""
        return self.damped_form is not None

    @property
    def reach(self) -> float:
        """How many standard deviations out its weight can be computed."""
        return _DAMPED_REACH if self.is_damped else REACH

    def damping(self, z: Array) -> Array:
        """The part of the density's exponent that `damped` takes at these places."""
        if not self.is_damped:
            return jnp.zeros_like(z)
        return jnp.where(jnp.abs(z) > _UNDAMPED, z * z / 2, 0)

    def damped(self, x: Array, closed: Closed) -> Array:
        """`function` times exp(-d), where the `damping` d is one more entry of `closed`."""
        *values, d = closed
        if self.damped_form is None:
            return self.function(x, tuple(values))
        return self.damped_form([*values, x], d)

    def weighted(
        self, function: Function, mean: Array, sd: Array, closed: Closed
    ) -> Callable[[Array], Array]:
        """`damped` or a derivative of it, times the density, as a function of z."""

        def at(z: Array) -> Array:
            damping = self.damping(z)
            return function(mean + sd * z, (*closed, damping)) * density(z, damping)

        return at

    def along_x(self, *kinds: Kind) -> list[Switch]:
        """The switches of these kinds that depend on x."""
        return [s for s in self.switches if s.kind in kinds and self.arity in s.inputs]

    def movers(self, *kinds: Kind) -> set[int]:
        """The closed-over values that the switches of these kinds depend on, beside x."""
        return {i for s in self.along_x(*kinds) for i in s.inputs} - {self.arity}

    def values(self, switches: Sequence[Switch], x: Array, closed: Closed) -> Array:
        """The values of some switches, in one vector."""
        return _joined([s.value((*closed, x)) for s in switches])

    def labels(self, switches: Sequence[Switch], x: Array, closed: Closed) -> Array:
        """Numbers that stay the same for as long as x passes none of these switches."""
        values = [(s.kind, s.value((*closed, x))) for s in switches]
        return _joined([jnp.floor(v) if kind is Kind.STAIRS else v > 0 for kind, v in values])

    def restate(self, x: Array, closed: Closed) -> None:
        """Repeat the switches as dead code, where an enclosing average will find them."""
        marks = {Kind.KINK: jnp.abs, Kind.JUMP: jnp.sign, Kind.STAIRS: jnp.floor}
        marks |= {Kind.BEND: jnp.tanh, Kind.EXPONENT: jnp.exp}
        for s in self.switches:
            if s.kind in LOOPED:
                inputs = _joined([(*closed, x)[i] for i in s.inputs])
                lax.map(jnp.sign, lax.stop_gradient(inputs) if s.kind is Kind.STOPPED else inputs)
            else:
                marks[s.kind](s.value((*closed, x)))


def _joined(parts: Sequence[Any]) -> Array:
    return jnp.concatenate([jnp.ravel(p).astype(float) for p in parts] or [jnp.zeros(0)])


def _as_real(value: Any) -> Any:
    """A complex array as its two parts, along a new first axis."""
    xp: Any = jnp if is_traced(value) else np  # a concrete value stays so, even under jit
    value = xp.asarray(value)
    return xp.stack([value.real, value.imag]) if jnp.iscomplexobj(value) else value


def _from_real(flat: Array, shape: tuple[int, ...], is_complex: bool) -> Array:
    return lax.complex(*flat.reshape(2, *shape)) if is_complex else flat.reshape(shape)


def trace_integrand(
    fn: Callable[[Array], Any],
    shape: tuple[int, ...],
    what: str = "The function given to sm.expect",
) -> tuple[Integrand, Closed]:
    """`fn` as an `Integrand` on x of this shape, and the values that it closes over."""

    def real_parts(x: Array) -> Any:
        result = jax.tree.map(jnp.asarray, fn(x))
        imaginary.extend(map(jnp.iscomplexobj, jax.tree.leaves(result)))
        return jax.tree.map(_as_real, result)

    imaginary: list[bool] = []
    x = jax.ShapeDtypeStruct(shape, float)
    with explained(what):
        program, constants = hoisted(*lift_constants(real_parts, x))
    leaves, tree = jax.tree.flatten(program.shapes)
    if not leaves:
        raise TypeError("fn returned nothing to average: it must return a number or an array.")
    closed = tuple(_as_real(c).ravel() for c in constants)
    kinds = [(c.shape, jnp.iscomplexobj(c)) for c in constants]

    def function(x: Array, closed: Closed) -> Array:
        given = [_from_real(c, *kind) for c, kind in zip(closed, kinds, strict=True)]
        return _joined(jax.tree.leaves(program(given, x)))

    def unflatten(vector: Array) -> Any:
        ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves])
        parts = [
            p.reshape(leaf.shape)
            for p, leaf in zip(jnp.split(vector, ends[:-1]), leaves, strict=True)
        ]
        return tree.unflatten(
            p[0] + 1j * p[1] if pair else p for p, pair in zip(parts, imaginary, strict=True)
        )

    flat = lambda closed, x: function(x, closed)
    traced = trace_program(flat, closed, x)[0]
    switches = find_switches(traced)
    if shape:
        return Integrand(function, unflatten, switches, len(closed)), closed
    f = Integrand(function, unflatten, [*with_plain_bends(traced, switches)], len(closed))
    if f.along_x(Kind.EXPONENT):
        f = replace(f, damped_form=damped(traced.inlined().pruned()))
    return f, closed


def by_closed(function: Function, index: int) -> Function:
    """The Jacobian in one closed-over value, along a new last axis."""

    def jacobian(x: Array, closed: Closed) -> Array:
        of = lambda value: function(x, (*closed[:index], value, *closed[index + 1 :]))
        at = closed[index]
        if at.size == 1:
            return jax.jvp(of, (at,), (jnp.ones_like(at),))[1][..., None]
        return jax.jacfwd(of)(at)

    return jacobian


@custom_vmap
def largest(value: Array) -> Array:
    """A scalar, or under `vmap` the largest of the batch, on which `lax.cond` still branches."""
    return value


largest.def_vmap(lambda size, batched, value: (largest(value.max(initial=0)), False))


def if_any(needed: Array, compute: Callable[[], _Record]) -> _Record:
    """`compute()`, or zeros if no member of a batch needs it."""
    once = jax.jit(compute)
    return lax.cond(largest(needed), once, lambda: jax.tree.map(jnp.zeros_like, once.eval_shape()))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def trusted(orders: int, advice: str, value: Array) -> Array:
    """`value`, with a warning once it is differentiated more than `orders` times."""
    return value


@trusted.defjvp
def _trusted_jvp(
    orders: int, advice: str, x: tuple[Array], dx: tuple[Array]
) -> tuple[Array, Array]:
    if orders > 0:
        return trusted(orders - 1, advice, *x), dx[0]
    warnings.warn(
        "The integrand of sm.expect may have a kink or a jump that moves with a value it closes "
        f"over, and derivatives in that value miss what the movement adds. {advice}",
        ConvergenceWarning,
        stacklevel=2,
    )
    return x[0], dx[0]
