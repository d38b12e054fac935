"""Runs online gradient descent on real committee machines, to set beside `online`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from statmech_jax.core.progress import progress_bar
from statmech_jax.extend import as_float, as_integer, is_traced, require_float64
from statmech_jax.scm.activations import (
    Activation,
    ActivationLike,
    control_names,
    parameters_of,
    resolve,
)
from statmech_jax.scm.overlaps import half_mean_square, require_possible
from statmech_jax.scm.simulate_chain import function_of
from statmech_jax.studies.simulation import Floats, Measurements, gathered, require_room

_BLOCK = 20_000  # examples between two updates of the progress bar


@dataclass(frozen=True, eq=False, repr=False)
class Training(Measurements):
    """Measurements on independent runs. `result[name]` is their mean, with the axes of `t` first.

    Attributes:
        t: The times that were simulated: with whole examples, the nearest to those asked for.
        samples: Each run's own measurements, along a last axis.
    """

    t: Floats
    samples: Mapping[str, Floats]


def simulate_online(
    t: ArrayLike,
    initial: Mapping[str, ArrayLike],
    /,
    *,
    N: int,
    eta: float,
    activation: ActivationLike = "relu",
    noise: float = 0.0,
    a: float | None = None,
    b: float | None = None,
    samples: int = 8,
    seed: int = 0,
    progress: bool | None = None,
    **parameters: float,
) -> Training:
    """Train students with N inputs by online gradient descent, with one fresh example a step.

    The results are `eps_g`, `Q` and `R`, as in `online`. A finite network has fluctuations of the
    size 1/√N, so it leaves a plateau earlier than the theory does from a smaller asymmetry.

    Args:
        t: One time or a list in ascending order: the number of examples over N.
        initial: The overlaps `"Q"` and `"R"` at time 0, which each student has exactly. The shape
            of `R` is K × M.
        N: The number of inputs, at least K + M.
        eta: The learning rate.
        activation: A name or a JAX function, as for the models.
        noise: The variance of the noise on the teacher's output.
        a: The student's output weight, by default √M/K.
        b: The teacher's, by default 1/√M.
        samples: The number of independent runs, whose scatter gives the error bars.
        seed: Fixes every random number.
        progress: Whether to show a bar. By default, in terminals and notebooks only.
        **parameters: The activation's parameters.
    """
    require_float64()
    if is_traced((t, initial, eta, noise, a, b, parameters)):
        raise TypeError("A simulation cannot run under jit, vmap or grad.")
    resolved, (Q, R) = resolve(activation), _overlaps(initial)
    own = control_names(resolved, ("t", "eta", "noise", "a", "b"))
    (K, M), values = (
        R.shape,
        parameters_of(resolved, {own.get(n, n): v for n, v in parameters.items()}),
    )
    N, samples = as_integer("N", N, K + M), as_integer("samples", samples, 2)
    a, b = math.sqrt(M) / K if a is None else a, 1 / math.sqrt(M) if b is None else b
    controls = {n: as_float(n, v) for n, v in {"eta": eta, "noise": noise, "a": a, "b": b}.items()}
    for name, value in (values | controls).items():
        if value.ndim or not np.isfinite(value):
            raise ValueError(f"{name} = {value} must be one finite number.")
        if name in ("eta", "noise") and value < 0:
            raise ValueError(f"{name} = {value} is outside its range [0, inf).")
    times = as_float("t", t)
    is_ordered = times.ndim < 2 and times.size and (np.diff(times.ravel(), prepend=0) >= 0).all()
    if not (is_ordered and np.isfinite(times).all()):
        raise ValueError(f"t = {t!r} must hold finite times in ascending order, from 0 on.")
    require_room("The overlaps", samples * (times.size + 1) * (K + M) ** 2, "Use fewer samples.")

    counts = np.rint(times * N).astype(int)
    variances, axes = np.linalg.eigh(Q - R @ R.T)
    vectors = np.tile(np.hstack([R, axes * np.sqrt(variances.clip(0))]), (samples, 1, 1))
    keys = jax.random.split(jax.random.key(as_integer("seed", seed, 0)), samples)
    rows, done = [], 0
    with progress_bar(progress, int(counts.max()), "examples") as bar:
        for count in counts.flat:
            for first in range(done, count, _BLOCK):
                last = min(first + _BLOCK, count)
                vectors = _train(resolved, values, controls, N, first, last, vectors, keys)
                vectors.block_until_ready()
                bar.update(int(last - first))
            rows.append(jax.device_get(_measure(resolved, values, controls, vectors)))
            done = count
    return Training(counts / N, gathered(rows, counts.shape))


def _overlaps(initial: Any) -> tuple[Floats, Floats]:
    if not isinstance(initial, Mapping) or set(initial) != {"Q", "R"}:
        raise TypeError(f"initial = {initial!r} must map 'Q' and 'R' to their values at time 0.")
    Q, R = (as_float(f"initial {name}", initial[name]) for name in "QR")
    Q = Q * np.eye(len(R)) if R.ndim and not Q.ndim else Q
    if R.ndim != 2 or not R.size or Q.shape != (len(R), len(R)):
        raise ValueError(
            f"initial Q and R have the shapes {Q.shape} and {R.shape}, but must be K × K and K × M."
        )
    require_possible(np.block([[Q, R], [R.T, np.eye(R.shape[1])]]), len(R))
    return Q, R


@partial(jax.jit, static_argnums=0)
def _train(
    activation: Activation,
    values: dict[str, Array],
    controls: dict[str, Array],
    N: int,
    first: int,
    last: int,
    vectors: Array,
    keys: Array,
) -> Array:
    """The students of each run after the examples from `first` up to `last`.

    The inputs are isotropic, so the axes may turn with the students. The first M are the teachers,
    and the next K span the rest of the students. Of the other N − K − M components of an input only
    the length matters, whose square has a χ² law. So a step is exact, and its cost is free of N.
    """
    g, (K, size) = function_of(activation, values), vectors.shape[1:]
    eta, noise, a, b = (controls[name] for name in ("eta", "noise", "a", "b"))

    def learn(example: Array, J: Array, key: Array) -> Array:
        normal, radial = jax.random.split(jax.random.fold_in(key, example))
        z = jax.random.normal(normal, (size + 1,))
        rest = jnp.where(size < N, 2 * jax.random.gamma(radial, jnp.maximum(N - size, 1) / 2), 0)
        outputs, slopes = jax.jvp(g, (J @ z[:-1],), (jnp.ones(K),))
        error = b * g(z[: size - K]).sum() + jnp.sqrt(noise) * z[-1] - a * outputs.sum()
        step = eta / N * a * error * slopes
        J += step[:, None] * z[:-1]
        outside = jnp.column_stack([J[:, size - K :], step * jnp.sqrt(rest)])
        return J.at[:, size - K :].set(jnp.linalg.qr(outside.T, mode="r").T)

    run = lambda J, key: jax.lax.fori_loop(first, last, partial(learn, key=key), J)
    return jax.vmap(run)(vectors, keys)


@partial(jax.jit, static_argnums=0)
def _measure(
    activation: Activation, values: dict[str, Array], controls: dict[str, Array], vectors: Array
) -> dict[str, Array]:
    """The results, with the runs along a last axis."""
    K, size = vectors.shape[1:]
    w = jnp.where(np.arange(size) < K, -controls["a"], controls["b"])

    def one(J: Array) -> dict[str, Array]:
        units = jnp.vstack([J, np.eye(size - K, size)])
        eps_g = half_mean_square(activation.kernel(**values), units @ units.T, w)
        return {"eps_g": eps_g, "Q": J @ J.T, "R": J[:, : size - K]}

    return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), jax.lax.map(one, vectors))
