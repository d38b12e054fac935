"""How sharp a smooth integrand of a vector can be, read from its program.

Two grids agree, and are both wrong, if a peak lies between the nodes of both. But a narrow feature
needs a switch that changes quickly where it is near zero, or a denominator that nearly vanishes.
Scouts walk toward those places and measure the slopes that they meet.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Var

from statmech_jax._jax.programs import trace_program
from statmech_jax.gaussian.covariance import Normal
from statmech_jax.gaussian.integrand import Closed, Integrand
from statmech_jax.gaussian.switches import SMOOTH, Kind

_SCOUTS, _STEPS = 32, 24
_DAMPING = 0.6  # of Newton's steps, so that a scout passes every distance from its goal
_RIM = 9.0  # in standard deviations, about that of the grids
_SATURATED = 50.0  # a switch this far from zero shapes nothing
_HIGH_POWER = 32  # a lower one narrows a peak less than six times
_POWERS = ("square", "integer_pow", "pow")
_DECAYING = ("exp", "cosh", "erf", "erfc", "logistic", "custom_jvp_call")  # have switches


class Sharpness(NamedTuple):
    """Inverse widths of the narrowest feature, in standard deviations.

    Attributes:
        inside: Among those that the grids reach. It is infinite if weight may lie beyond them.
        anywhere: The same with those further out, which matter at other means.
        by_axis: The part of that along each axis.
    """

    inside: Array
    anywhere: Array
    by_axis: Array


def sharpness(f: Integrand, normal: Normal, closed: Closed) -> Sharpness:
    """That of `f` under this distribution. Not differentiable."""
    switches = [s for s in f.along_x(*SMOOTH) if s.equation.primitive.name not in _POWERS]
    powers, root = _powers(f, normal.mean, closed), normal.root

    def parts(z: Array) -> list[Array]:
        x = normal.mean + (root * z).sum(axis=1)
        return [*(f.values([s], x, closed) for s in switches), powers(x)]

    sizes = [part.size for part in jax.eval_shape(parts, normal.mean)]
    if not sum(sizes):
        return Sharpness(jnp.zeros(()), jnp.zeros(()), jnp.zeros(len(root)))
    is_straight = np.repeat([*(f.arity not in s.curved for s in switches), False], sizes)
    grows = np.repeat([*(s.kind is Kind.EXPONENT for s in switches), False], sizes)

    def step(z: Array, goal: Array) -> tuple[Array, Sharpness]:
        both = lambda z: (jnp.concatenate(parts(z)),) * 2
        slopes, values = jax.jacfwd(both, has_aux=True)(z)
        steep = jnp.sqrt((slopes**2).sum(axis=1))
        # On a parabola this is the same at any distance from the vertex.
        sharp = steep / jnp.sqrt(1 + jnp.abs(values))
        escapes = grows & ((z * z).sum() > 0.99 * _RIM**2) & ((slopes * z).sum(axis=1) > _RIM**2)
        inside = jnp.where(escapes, jnp.inf, jnp.where(jnp.abs(values) < _SATURATED, sharp, 0))
        anywhere = jnp.fmax(inside, jnp.where(is_straight, steep, sharp))
        found = Sharpness(inside, anywhere, jnp.abs(slopes) * (anywhere / steep)[:, None])
        move = _DAMPING * values[goal] * slopes[goal] / steep[goal] ** 2
        z = jnp.where(jnp.isfinite(move).all(), z - move, z / 2)
        z /= jnp.maximum(1, jnp.sqrt((z * z).sum()) / _RIM)
        return z, jax.tree.map(lambda a: jnp.where(a > 0, a, 0).max(axis=0), found)

    goals = jnp.arange(_SCOUTS) * sum(sizes) // _SCOUTS
    walk = lambda z, _: jax.vmap(step)(z, goals)
    return jax.tree.map(
        lambda a: a.max(axis=(0, 1)), lax.scan(walk, _starts(len(root)), length=_STEPS)[1]
    )


def _starts(dim: int) -> np.ndarray:
    """Points in the bulk, and in turn pairs of opposite points on the rim."""
    z = np.random.RandomState(dim).standard_normal((_SCOUTS // 4, 4, dim))
    z[:, 1] *= _RIM / np.linalg.norm(z[:, 1], axis=1, keepdims=True)
    z[:, 3] = -z[:, 1]
    return z.reshape(-1, dim)


def _powers(f: Integrand, x: Array, closed: Closed) -> Callable[[Array], Array]:
    """Switches for quotients and powers, whose operands have no scale of their own."""
    traced = trace_program(f.function, x, closed)[0].inlined().pruned()
    varying, decaying, pairs = {traced.invars[0]}, set(), []
    among = lambda known, atom: isinstance(atom, Var) and atom in known
    for eqn in traced.eqns:
        if not any(among(varying, v) for v in eqn.invars):
            continue
        name = eqn.primitive.name
        varying.update(eqn.outvars)
        if name in _DECAYING or any(among(decaying, v) for v in eqn.invars):
            decaying.update(eqn.outvars)
        if name in ("div", "integer_pow", "pow"):
            pairs.append(eqn)
    operands = [v for eqn in pairs for v in eqn.invars]
    program = replace(traced, outvars=operands).pruned()

    def switches(x: Array) -> Array:
        found, given = [jnp.zeros(0)], iter(program(x, *closed))
        for eqn in pairs:
            values, name = [next(given) for _ in eqn.invars], eqn.primitive.name
            at = int(name == "div")
            size, power = jnp.abs(values[at]), -1 if at else eqn.params.get("y", values[-1])
            if name == "pow" and among(varying, eqn.invars[1]):
                found.append(power * jnp.log(size))
            elif among(varying, eqn.invars[at]) and not (
                name == "integer_pow" and 0 <= power <= _HIGH_POWER
            ):
                pole = size / lax.stop_gradient(size) * (not among(decaying, eqn.invars[at]))
                high = jnp.where(power > _HIGH_POWER, power * (size - 1), 0)
                found.append(jnp.where(power < 0, pole, high))
        return jnp.concatenate([part.ravel() for part in found])

    return switches
