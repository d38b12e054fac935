"""A user's loss, traced once, and the places at which to look at it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from statmech_jax._jax.fusion.graph import Operation, flatten
from statmech_jax._jax.programs import trace_program
from statmech_jax.gaussian.bends import degree_of
from statmech_jax.gaussian.integrand import SHARP, Closed, Integrand, trace_integrand
from statmech_jax.gaussian.switches import LOOPED, SMOOTH, Switch, find_switches

# The distances from a centre at which a loss is sampled. Neither is round, so no sample is a kink.
NEAREST, FARTHEST = 1.0137e-9, 1.0291e9
_NEARBY = np.geomspace(NEAREST, 1, 48)  # the widths that a sharp turn is tried for
_NOISE = 1e-10  # a relative change of the curvature that is put down to cancellation
# Between kinks, these operations are constant, and the others return an operand or its negative.
_CHOICES = ("lt", "le", "gt", "ge", "eq", "ne", "sign")
_CHOSEN = ("abs", "max", "min", "clamp", "select_n", "reduce_max", "convert_element_type")


@dataclass(frozen=True, eq=False)
class Loss:
    """A pure function of `(z, closed)`.

    Attributes:
        integrand: The function, with its switches.
        landmarks: Switches that an average may ignore, but at which a loss may fail to be convex:
            those of low powers, and of tests for equality.
        is_quadratic: Whether it is a line or a parabola from each kink to the next.
    """

    integrand: Integrand
    landmarks: Sequence[Switch]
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

    def bends(self, closed: Closed) -> Array:
        """A row for each place where it turns smoothly: the place, and the turn's inverse width."""
        places, slopes = self._zeros(self.integrand.along_x(*SMOOTH), closed)
        if not self.is_quadratic:  # sqrt(z * z + a) turns at the origin, and has no switch
            places, slopes = jnp.append(places, 0.0), jnp.append(slopes, 0.0)
            slopes = jnp.maximum(abs(slopes), self._steepness(places, closed))
        # A curved switch may be flat at the origin, and must still mark its place.
        return jnp.stack([places, jnp.maximum(abs(slopes), 1)], axis=1)

    def _steepness(self, places: Array, closed: Closed) -> Array:
        """An inverse width of the curvature around each place, whatever the formula.

        On each side it takes the distance at which the curvature has made half of its change.
        """
        offsets = np.outer([-1, 1], np.append(0, _NEARBY))
        curvature = jnp.vectorize(lambda z: self.parabola(z, closed)[2])
        both = curvature(places[:, None, None] + offsets)
        centre, nearest, beside = both[..., :1], both[..., 1:2], both[..., 1:]
        change = jnp.nan_to_num(abs(beside - nearest), posinf=0)
        has_turned = change > change.max(axis=-1, keepdims=True) / 2 + _NOISE * abs(nearest)
        # A pole, as in abs(z) ** 1.5 or a barrier, has no width. It lies on a kink.
        is_pole = ~jnp.isfinite(centre) | ((2 * centre < nearest) & (nearest > beside[..., 1:2]))
        return jnp.where(has_turned & ~is_pole, 0.5 / _NEARBY, 0).max(axis=(1, 2))

    def centres(self, closed: Closed) -> Array:
        """The origin, and the places around which its formula is written."""
        switches = [*self.integrand.along_x(*SHARP, *SMOOTH), *self.landmarks]
        return jnp.append(self._zeros(switches, closed)[0], 0.0)

    def _zeros(self, switches: Sequence[Switch], closed: Closed) -> tuple[Array, Array]:
        """One Newton step from the origin, which is exact for a straight switch, and the slopes."""
        values = lambda z: self.integrand.values(switches, z, closed)
        value, slope = jax.jvp(values, (0.0,), (1.0,))
        finite = lambda a: jnp.nan_to_num(a, posinf=0, neginf=0)
        return finite(-value / slope), finite(slope)


def trace_loss(loss: Callable[[Array], Any]) -> tuple[Loss, Closed]:
    """`loss` as a `Loss`, and the values that it closes over."""

    def one_number(z: Array) -> Array:
        value = loss(z)
        is_array = isinstance(value, Array | np.ndarray | np.number | float | int)
        if not is_array or jnp.ndim(value) or jnp.iscomplexobj(value):
            raise TypeError(
                f"loss must return one real number for one z, but returned {value!r}. "
                "If it closes over an array, use jax.vmap over that."
            )
        return jnp.asarray(value, float)

    f, closed = trace_integrand(one_number, (), "The loss")
    if f.along_x(*LOOPED):
        raise TypeError(
            "loss has a kink inside a loop or a table, where it cannot be located. Write it with "
            "jnp.abs, jnp.maximum or jnp.where."
        )
    return Loss(f, _landmarks(f, closed), _degree(f, closed) <= 2), closed


def _degree(f: Integrand, closed: Closed) -> float:
    """The highest degree in z of its pieces, which is infinite unless all are polynomials."""
    graph = flatten(f.function, 0.0, closed)
    degrees: dict[Operation, float] = {graph.arguments[0]: 1}
    for node in graph.order:
        each = [degrees.get(source, 0) for source, _ in node.inputs]
        if any(each) and node.name not in _CHOICES:
            degrees[node] = max(each) if node.name in _CHOSEN else degree_of(node.equation, each)
    return degrees.get(graph.outputs[0][0], 0)


def _landmarks(f: Integrand, closed: Closed) -> list[Switch]:
    flat = lambda closed, z: f.function(z, closed)
    program = trace_program(flat, closed, 0.0)[0].inlined().pruned()
    # Equality is no switch, so it is read as an ordering that the program may not otherwise use.
    eqns = [
        e.replace(primitive=lax.le_to_p) if e.primitive in (lax.eq_p, lax.ne_p) else e
        for e in program.eqns
    ]
    switches = find_switches(replace(program, eqns=eqns))
    names = ("square", "integer_pow", "le_to")
    return [s for s in switches if s.equation.primitive.name in names and f.arity in s.inputs]


def ladders(centres: Array, rungs: int) -> tuple[Array, np.ndarray]:
    """For each centre a rising row of samples on all scales, and their distances from it."""
    distances = np.geomspace(NEAREST, FARTHEST, rungs)
    offsets = np.concatenate([-distances[::-1], distances])
    # Beside a far centre the nearest samples would round to the centre itself.
    return centres[:, None] + offsets + 1e-14 * jnp.abs(centres)[:, None] * np.sign(
        offsets
    ), offsets
