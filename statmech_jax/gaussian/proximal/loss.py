"""A user's loss, traced once, and the places at which to look at it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.programs import trace_program
from statmech_jax.bounds.rules import LINEAR, MOVES
from statmech_jax.gaussian.enclosure import Enclosure
from statmech_jax.gaussian.integrand import Closed, Integrand, trace_integrand
from statmech_jax.gaussian.switches import Kind, joined

# The distances from a centre at which a loss is sampled. Neither is round, so no sample is a kink.
NEAREST, FARTHEST = 1.0137e-9, 1.0291e9
_SWITCHED = ("abs", "sign", "max", "min", "lt", "le", "gt", "ge", "and", "or", "not")


@dataclass(frozen=True, eq=False)
class Loss:
    """A pure function of `(z, closed)`.

    Attributes:
        integrand: The function, with its switches.
        is_quadratic: Whether it is a line or a parabola from each kink to the next.
    """

    integrand: Integrand
    is_quadratic: bool

    def tangent(self, z: Array, closed: Closed) -> tuple[Array, Array]:
        """The value and the slope."""
        return jax.jvp(lambda z: self.integrand.function(z, closed)[0], (z,), (jnp.ones_like(z),))

    def parabola(self, z: Array, closed: Closed) -> tuple[Array, Array, Array]:
        """The value, the slope and the curvature."""
        both, slopes = jax.jvp(lambda z: self.tangent(z, closed), (z,), (jnp.ones_like(z),))
        return *both, slopes[1]

    def tangents(self, z: Array, closed: Closed) -> tuple[Array, Array]:
        """`tangent` at each entry of an array."""
        return jnp.vectorize(lambda z: self.tangent(z, closed))(z)

    def centres(self, closed: Closed) -> Array:
        """The origin, and the places around which its formula is written.

        Each is one Newton step from the origin to a zero, which is exact for a straight argument.
        """
        f = self.integrand
        values = lambda z: jnp.append(f.values(z, closed), _arguments(f, z, closed))
        value, slope = jax.jvp(values, (0.0,), (1.0,))
        return jnp.append(jnp.nan_to_num(-value / slope, posinf=0, neginf=0), 0.0)


def trace_function(
    loss: Callable[[Array], Any], shape: tuple[int, ...]
) -> tuple[Integrand, Closed]:
    """A loss of a z of this shape, and the values that it closes over."""

    def one_number(z: Array) -> Array:
        value = loss(z)
        is_array = isinstance(value, Array | np.ndarray | np.number | float | int)
        if not is_array or jnp.ndim(value) or jnp.iscomplexobj(value):
            raise TypeError(
                f"loss must return one real number for one z, but returned {value!r}. "
                "If it closes over an array, use jax.vmap over that."
            )
        return jnp.asarray(value, float)

    return trace_integrand(one_number, shape, "The loss")


def trace_loss(loss: Callable[[Array], Any]) -> tuple[Loss, Closed]:
    """A loss of one number as a `Loss`, and the values that it closes over."""
    f, closed = trace_function(loss, ())
    if f.has(Kind.HIDDEN):
        raise TypeError(
            "loss has a kink inside an iteration, where it cannot be located. Write it with "
            "jnp.abs, jnp.maximum or jnp.where."
        )
    curvature = lambda *given: Loss(f, False).parabola(given[-1], given[:-1])[2]
    bounds = Enclosure.of(trace_program(curvature, *f.program.example)[0])
    return Loss(f, bounds.is_exact[0] and not bounds.gaps), closed


def _arguments(f: Integrand, z: Array, closed: Closed) -> Array:
    """Those of its smooth nonlinear functions of z, and the gaps in its tests for equality."""
    program, found = f.program, []
    for eqn in program.eqns:
        name, given = eqn.primitive.name, replace(program, outvars=eqn.invars)
        is_plain = name in (*LINEAR, *MOVES, *_SWITCHED, "mul", "div")
        if not is_plain and any(given.reached([*[False] * len(closed), True])):
            first, *others = given.pruned()(*closed, z)
            found.append(first - others[0] if len(others) == 1 and name != "pow" else first)
    return joined(found)


def ladders(centres: Array, rungs: int) -> tuple[Array, np.ndarray]:
    """For each centre a rising row of samples on all scales, and their distances from it."""
    distances = np.geomspace(NEAREST, FARTHEST, rungs)
    offsets = np.concatenate([-distances[::-1], distances])
    # Beside a far centre the nearest samples would round to the centre itself.
    return centres[:, None] + offsets + 1e-14 * jnp.abs(centres)[:, None] * np.sign(
        offsets
    ), offsets
