"""A user's function of x, traced once, with the values that it closes over made explicit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from statmech_jax._jax.arrays import is_traced
from statmech_jax._jax.hoisting import hoisted
from statmech_jax._jax.lifting import lift_constants
from statmech_jax._jax.programs import Program, trace_program
from statmech_jax.bounds.interpreter import Gap
from statmech_jax.bounds.rules import LINEAR, MOVES, PRODUCTS
from statmech_jax.core.advice import explained
from statmech_jax.gaussian.enclosure import Enclosure
from statmech_jax.gaussian.switches import SHARP, Kind, find_switches, joined

Closed = tuple[Any, ...]  # arrays of JAX or of NumPy
"""The constants of an integrand and the traced values that it closes over, as real vectors."""

Function = Callable[[Array, Closed], Array]


@dataclass(frozen=True, eq=False)
class Integrand:
    """A pure function of `(x, closed)`, whose outputs are joined in one vector.

    Attributes:
        program: Its arguments are `(*closed, x)`, and its results the parts of that vector.
        unflatten: Turns such a vector back into what the user's function returns.
    """

    program: Program
    unflatten: Callable[[Array], Any]

    @cached_property
    def _switches(self) -> tuple[list[Kind], Program]:
        """The kind of each switch, and the program of their values."""
        kinds: list[Kind] = []

        def values(*arguments: Array) -> list[Array]:
            found = find_switches(self.program, arguments)
            kinds.extend(kind for kind, _ in found)
            return [value for _, value in found]

        return kinds, trace_program(values, *self.program.example)[0].inlined()

    @property
    def kinds(self) -> list[Kind]:
        """Those of its switches."""
        return self._switches[0]

    def function(self, x: Array, closed: Closed) -> Array:
        """Its value."""
        return jnp.concatenate(self.program(*closed, x))

    @property
    def outputs(self) -> int:
        """The length of that vector."""
        return sum(v.aval.size for v in self.program.outvars)  # type: ignore

    def has(self, *kinds: Kind) -> bool:
        """Whether it has a switch of one of these kinds."""
        return any(kind in kinds for kind in self.kinds)

    def movers(self, *kinds: Kind) -> set[int]:
        """The closed-over values whose derivatives reach the switches of these kinds."""
        program = self._only(kinds)
        eqns = [e for e in program.eqns if e.primitive.name != "stop_gradient"]
        each = np.eye(len(program.invars), dtype=bool)[:-1].tolist()
        return {i for i, one in enumerate(each) if any(replace(program, eqns=eqns).reached(one))}

    def values(self, x: Array, closed: Closed) -> Array:
        """Those of its `SHARP` switches, in one vector."""
        return joined(self._sharp(*closed, x))

    def labels(self, x: Array, closed: Closed) -> Array:
        """Numbers that stay the same for as long as x passes none of these switches."""
        values = self.values(x, closed)
        return jnp.where(self.is_stairs, jnp.floor(values), values > 0)

    @cached_property
    def is_stairs(self) -> np.ndarray:
        """For each of the `values`, whether it marks a jump at every integer."""
        kinds = np.array([kind for kind in self.kinds if kind in SHARP], int)
        sizes = np.array([math.prod(v.aval.shape) for v in self._sharp.outvars], int)  # type: ignore
        return np.repeat(kinds == Kind.STAIRS, sizes)

    @cached_property
    def enclosure(self) -> Enclosure:
        """The bounds of `function`."""
        return Enclosure.of(self.program)

    @cached_property
    def switch_enclosure(self) -> Enclosure:
        """The bounds of `values`, and of their slopes along a scalar x or each axis of a vector."""

        def both(*arguments: Array) -> tuple[Array, Array]:
            *closed, x = arguments
            twice = lambda x: (self.values(x, tuple(closed)),) * 2
            if x.ndim:
                return jax.jacfwd(twice, has_aux=True)(x)[::-1]
            return jax.jvp(twice, (x,), (jnp.ones_like(x),), has_aux=True)[:2]

        return Enclosure.of(trace_program(both, *self.program.example)[0])

    @property
    def may_jump(self) -> bool:
        """Whether a jump may lie away from any break, and so between an edge and its node."""
        return self.has(Kind.HIDDEN) or bool(self.enclosure.gaps - {Gap.POLE})

    @property
    def is_bounded(self) -> bool:
        """Whether its bounds prove that it is analytic, and rest on no sample."""
        return not (self.has(Kind.HIDDEN) or self.enclosure.gaps)

    @property
    def is_straight(self) -> bool:
        """Whether each of the `values` is affine in x, from one break to the next."""
        return self.switch_enclosure.is_exact[1] and not self.switch_enclosure.gaps

    @property
    def is_pieced(self) -> bool:
        """Whether a switch depends on which side of another x lies."""
        inputs = [*[False] * (len(self._sharp.invars) - 1), True]
        choices = [
            e for e in self._sharp.eqns if e.primitive.name not in (*LINEAR, *PRODUCTS, *MOVES)
        ]
        operands = [atom for eqn in choices for atom in eqn.invars]
        return any(replace(self._sharp, outvars=operands).reached(inputs))

    @cached_property
    def _sharp(self) -> Program:
        return self._only(SHARP)

    def _only(self, kinds: Sequence[Kind]) -> Program:
        own, program = self._switches
        chosen = [value for kind, value in zip(own, program.outvars, strict=True) if kind in kinds]
        return replace(program, outvars=chosen).pruned(effects=False)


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

    def function(closed: Closed, x: Array) -> list[Array]:
        given = [_from_real(c, *kind) for c, kind in zip(closed, kinds, strict=True)]
        return [joined([leaf]) for leaf in jax.tree.leaves(program(given, x))]

    def unflatten(vector: Array) -> Any:
        ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves])
        parts = [
            p.reshape(leaf.shape)
            for p, leaf in zip(jnp.split(vector, ends[:-1]), leaves, strict=True)
        ]
        return tree.unflatten(
            p[0] + 1j * p[1] if pair else p for p, pair in zip(parts, imaginary, strict=True)
        )

    return Integrand(trace_program(function, closed, x)[0].inlined().pruned(), unflatten), closed
