"""A Markov chain for the weights of a committee machine, each unit on its own sphere.

The rows of `w` are the student's units divided by √N. The inputs are isotropic, so the teacher's
units may be the first M axes, and then R_ij is `w[i, j]`.

A step is Langevin dynamics with inertia: draw momenta, follow Hamilton's equations along great
circles, and accept the end by Metropolis's rule, which removes all bias of the time step.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from statmech_jax.scm.activations import Activation, resolve
from statmech_jax.scm.functions import FunctionKernel
from statmech_jax.scm.kernels import Kernel

LEAPS = 16  # gradients in one step
_ACCEPTANCE = 0.75
_LONGEST = 0.15  # a step then lasts under half a period of the free motion on the sphere
_NAMED: dict[str, Callable[..., Array]] = {
    "relu": jax.nn.relu,
    "leaky_relu": lambda x, leak: jax.nn.leaky_relu(x, leak),
    "erf": lambda x: lax.erf(x / math.sqrt(2)),
    "gelu": partial(jax.nn.gelu, approximate=False),
}


class Chain(NamedTuple):
    """The state of one sample.

    Attributes:
        w: The weights.
        dt: The time between two gradients.
        inputs: The training set, one input to a row. In the annealed measure it is empty.
    """

    w: Array
    dt: Array
    inputs: Array


def function_of(activation: Activation, parameters: dict[str, Any]) -> Callable[[Array], Array]:
    """The activation itself, for arrays."""
    if isinstance(activation.kernel, FunctionKernel):
        return jnp.vectorize(activation.kernel.scalar(parameters))
    return next(partial(g, **parameters) for n, g in _NAMED.items() if resolve(n) is activation)


def _generalization_error(kernel: Kernel, M: int, w: Array) -> Array:
    """Eq. 6. The kernel's constant drops out of it."""
    K = len(w)
    h = lambda c: (kernel.linear * c + jax.vmap(kernel.remainder)(c)).sum()
    between = jnp.where(jnp.eye(K, dtype=bool), 0, w @ w.T)
    students = h(between.ravel()) + K * (kernel.linear + kernel.nonlinear)
    teachers = (kernel.linear + kernel.nonlinear) / 2
    return M / (2 * K**2) * students - h(w[:, :M].ravel()) / K + teachers


def _tangent(w: Array, v: Array) -> Array:
    return v - w * (w * v).sum(axis=1, keepdims=True)


def _trajectory(force: Callable[[Array], Array], w: Array, p: Array, dt: Array) -> tuple:
    """Leapfrog, where `p` is conjugate to the weights √N w."""
    root = math.sqrt(w.shape[1])

    def leap(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        w, p = state
        p = _tangent(w, p + jnp.where((i == 0) | (i == LEAPS), dt / 2, dt) * force(w) / root)
        # Cayley's form of the turn: as exactly reversible as sine and cosine, and much cheaper.
        half = jnp.where(i < LEAPS, dt, 0) / (2 * root)
        speed2 = (p * p).sum(axis=1, keepdims=True)
        shrink = 2 / (1 + half**2 * speed2)
        return (shrink - 1) * w + shrink * half * p, (shrink - 1) * p - shrink * half * speed2 * w

    w, p = lax.fori_loop(0, LEAPS + 1, leap, (w, p))
    return w / jnp.linalg.norm(w, axis=1, keepdims=True), p


@partial(jax.jit, static_argnums=(0, 1, 2))
def advance(
    activation: Activation,
    M: int,
    steps: int,
    parameters: dict[str, Any],
    strength: float,
    tuning: float,
    chains: Chain,
    keys: Array,
) -> tuple[Chain, Array, dict[str, Array]]:
    """Run all samples, and return them with their mean weights and what each step measured.

    Args:
        activation: That of student and teacher.
        M: The number of teacher units.
        steps: How many to take.
        parameters: The activation's.
        strength: βP, by which the error is multiplied in the Gibbs weight.
        tuning: How fast `dt` adapts. It must be 0 while measurements count.
        chains: The samples, along a first axis.
        keys: One for each.
    """
    kernel, g = activation.kernel(**parameters), function_of(activation, parameters)
    eps_g = partial(_generalization_error, kernel, M)

    def run(chain: Chain, key: Array) -> tuple[Chain, Array, dict[str, Array]]:
        K, inputs = len(chain.w), chain.inputs
        labels = g(inputs[:, :M]).sum(axis=1) / math.sqrt(M)

        def eps_t(w: Array) -> Array:
            if not len(inputs):
                return eps_g(w)
            return jnp.mean((g(inputs @ w.T).sum(axis=1) * math.sqrt(M) / K - labels) ** 2) / 2

        def step(state: tuple[Array, ...], key: Array) -> tuple[tuple[Array, ...], dict]:
            w, error, dt, total = state
            draw, luck = jax.random.split(key)
            jitter, threshold = jax.random.uniform(luck, (2,))
            p = _tangent(w, jax.random.normal(draw, w.shape))
            # A step of fixed length could bring some mode back to where it began.
            force = jax.grad(lambda w: -strength * eps_t(w))
            moved, pushed = _trajectory(force, w, p, dt * (0.6 + 0.8 * jitter))
            proposed = eps_t(moved)
            gain = strength * (error - proposed) + (p**2 - pushed**2).sum() / 2
            chance = jnp.nan_to_num(jnp.exp(jnp.minimum(gain, 0)))
            w = jnp.where(threshold < chance, moved, w)
            error = jnp.where(threshold < chance, proposed, error)
            dt = jnp.minimum(dt * jnp.exp(tuning * (chance - _ACCEPTANCE)), _LONGEST)
            measured = {
                "eps_g": eps_g(w) if len(inputs) else error,
                "eps_t": error,
                "Q_tilde": M * (w.mean(axis=0) ** 2).sum(),
                "r_tilde": (w[:, :M] ** 2).sum() / K,
                "acceptance": chance,
            }
            return (w, error, dt, total + w), measured

        start = (chain.w, eps_t(chain.w), chain.dt, jnp.zeros_like(chain.w))
        (w, _, dt, total), series = lax.scan(step, start, jax.random.split(key, steps))
        return Chain(w, dt, inputs), total / steps, series

    return jax.vmap(run)(chains, keys)
