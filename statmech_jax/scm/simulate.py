"""Samples real committee machines from the Gibbs measure, to set beside the theory."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from statmech_jax import ConvergenceWarning
from statmech_jax.core.progress import progress_bar
from statmech_jax.extend import as_float, as_integer, require_float64
from statmech_jax.scm.activations import ActivationLike, parameters_of, resolve
from statmech_jax.scm.simulate_chain import Chain, advance
from statmech_jax.studies.simulation import (
    Floats,
    Simulation,
    checked_loads,
    gathered,
    require_room,
)

_BLOCKS = 30  # of steps; the first third are discarded
_DISCARDED = 10
_STARTS = ("unspecialised", "specialised")


@dataclass(frozen=True, eq=False, repr=False)
class Sampling(Simulation):
    """A `Simulation` of a Gibbs measure.

    Attributes:
        equilibrated: At each load, whether the chains passed the checks for equilibrium.
    """

    equilibrated: NDArray[np.bool_]


def simulate(
    *,
    alpha: ArrayLike,
    N: int,
    K: int,
    M: int | None = None,
    activation: ActivationLike = "relu",
    beta: float = 0.0,
    start: Literal["unspecialised", "specialised"] = "unspecialised",
    samples: int = 8,
    steps: int = 900,
    seed: int = 0,
    progress: bool | None = None,
    **parameters: float,
) -> Sampling:
    """Sample students with real weights by Langevin dynamics on their spheres.

    The results are `eps_g` (Eq. 6) and `eps_t` (Eq. 3); `R`, `S`, `C`, `q` and `p` as in
    `quenched`; `Q_tilde`, `R_tilde` and `r_tilde` (Eq. 1), which `aggregated` calls Q, R and r; and
    the `acceptance` rate. At small N, units trade teachers just above the transition: `R`, `S`, `q`
    and `p` then look unspecialised, while `r_tilde` does not depend on who follows whom.

    Args:
        alpha: The load βP/NK, or an array of loads, which are simulated independently.
        N: The number of inputs.
        K: The number of student units.
        M: The number of teacher units, at most N. By default it is K.
        activation: A name or a JAX function, as for the models.
        beta: The inverse temperature. At 0 the measure is the annealed one, exp(−αNK eps_g).
            Otherwise each sample has a training set of its own, of αNK/β normal inputs.
        start: Random weights, or weights close to the teacher's.
        samples: The number of independent chains, whose scatter gives the error bars.
        steps: Of each chain, with 17 gradients each. The first third are discarded.
        seed: Fixes every random number.
        progress: Whether to show a bar. By default, in terminals and notebooks only.
        **parameters: The activation's parameters.

    Warns:
        ConvergenceWarning: If the chains drift, move too slowly or disagree. A metastable state
            passes these checks: near a first-order transition, compare the two starts.
    """
    require_float64()
    loads, resolved = checked_loads(alpha), resolve(activation)
    N, K = as_integer("N", N, 2), as_integer("K", K, 1)
    M = as_integer("M", K if M is None else M, 1)
    samples, seed = as_integer("samples", samples, 2), as_integer("seed", seed, 0)
    length = math.ceil(as_integer("steps", steps, 2 * _BLOCKS) / _BLOCKS)
    values = parameters_of(resolved, parameters)
    for name, value in {**values, "beta": as_float("beta", beta)}.items():
        if value.ndim or not np.isfinite(value):
            raise ValueError(f"{name} = {value} must be one finite number.")
    if beta < 0:
        raise ValueError(f"beta = {beta} is outside its range [0, inf).")
    if M > N:
        raise ValueError(
            f"M = {M} is outside its range [1, N = {N}]: a teacher has at most N orthonormal units."
        )
    if start not in _STARTS:
        raise ValueError(f"start = {start!r} must be 'unspecialised' or 'specialised'.")
    sizes = np.rint(loads * N * K / beta) if beta else np.zeros_like(loads)
    if beta and not sizes.all():
        raise ValueError(
            f"alpha = {loads.min():g} gives an empty training set: at beta = {beta:g} it must be "
            f"at least beta/NK = {beta / (N * K):.3g}."
        )
    loads = sizes * beta / (N * K) if beta else loads
    require_room("The weights", samples * K * max(N, K), "Use a smaller N, K or samples.")
    require_room(
        "The training sets", samples * sizes.max() * max(N, K), "Raise beta, or set it to 0."
    )

    rows, faults = [], []
    keys = jax.random.split(jax.random.key(seed), (_BLOCKS + 1, samples))
    with progress_bar(progress, loads.size * _BLOCKS, "blocks") as bar:
        for load, size in zip(loads.flat, sizes.flat, strict=True):
            # A load's numbers do not depend on which other loads are asked for.
            own = jax.vmap(jax.vmap(jax.random.fold_in, (0, None)), (0, None))(keys, _tag(load))
            chains = _begin(own[-1], N, K, M, int(size), start == "specialised", load)
            blocks = []
            for block in range(_BLOCKS):
                tuning = 0.5 / (1 + block) if block < _DISCARDED else 0.0
                chains, *measured = advance(
                    resolved, M, length, values, float(load * N * K), tuning, chains, own[block]
                )
                blocks.append(jax.device_get(measured))
                bar.update()
            rows.append(_summary(blocks, M))
            faults.append(_fault([series for _, series in blocks[_DISCARDED:]], annealed=not beta))
    _warn(loads, faults)
    settled = np.reshape([fault is None for fault in faults], loads.shape)
    return Sampling(loads, gathered(rows, loads.shape), settled)


def _tag(load: float) -> np.uint32:
    return np.float32(load).view(np.uint32)


@jax.jit(static_argnums=(1, 2, 3, 4, 5))
def _begin(keys: Array, N: int, K: int, M: int, P: int, specialised: bool, load: float) -> Chain:
    def one(key: Array) -> Chain:
        normal = jax.random.normal(key, (K + P, N))
        w = normal[:K] / math.sqrt(N)
        if specialised:
            w = 0.3 * w + jax.nn.one_hot(np.arange(K) % M, N)
        dt = 0.1 / jnp.sqrt(1 + load * M)  # the units' sum is the stiffest mode
        return Chain(w / jnp.linalg.norm(w, axis=1, keepdims=True), dt, normal[K:])

    return jax.vmap(one)(keys)


def _summary(blocks: list[Any], M: int) -> dict[str, Floats]:
    """Each sample's time averages."""
    from scipy.optimize import linear_sum_assignment

    kept = blocks[_DISCARDED:]
    means = {name: np.mean([s[name] for _, s in kept], axis=(0, 2)) for name in kept[0][1]}
    half = len(kept) // 2
    early, late = (np.mean([w for w, _ in part], axis=0) for part in (kept[:half], kept[half:]))
    K = early.shape[1]
    overlaps = np.array([w[..., :M] for w, _ in blocks[_DISCARDED - 1 :]])
    # Units are matched on the block before, or noise would pass for specialisation.
    match = lambda R: linear_sum_assignment(np.tile(R, math.ceil(K / M)), maximize=True)[1] % M
    own = np.array([[match(R) for R in block] for block in overlaps[:-1]])
    R = np.take_along_axis(overlaps[1:], own[..., None], axis=3).mean(axis=(0, 2, 3))
    R_tilde = overlaps[1:].sum(axis=3).mean(axis=(0, 2))
    # The two halves of a run stand for two replicas.
    q = (early * late).sum(axis=(1, 2)) / K
    shared = (early.sum(axis=1) * late.sum(axis=1)).sum(axis=1) / K
    per_other = lambda total, count: total / (count - 1) if count > 1 else np.zeros_like(total)
    return {
        "eps_g": means["eps_g"],
        "eps_t": means["eps_t"],
        "R": R,
        "S": per_other(R_tilde - R, M),
        "C": per_other(means["Q_tilde"] * K / M - 1, K),
        "q": q,
        "p": per_other(shared - q, K),
        "Q_tilde": means["Q_tilde"],
        "R_tilde": R_tilde,
        "r_tilde": means["r_tilde"],
        "acceptance": means["acceptance"],
    }


def _fault(blocks: list[dict[str, Floats]], annealed: bool) -> str | None:
    """Why the chains are not in equilibrium, if they are not."""
    from scipy.special import stdtrit

    if np.mean([block["acceptance"] for block in blocks], axis=(0, 2)).min() < 0.2:
        return "most moves are rejected"
    for name in ("eps_g", "r_tilde"):
        series = np.concatenate([block[name] for block in blocks], axis=1)
        samples, noise = len(series), series.var(axis=1).mean() + 1e-24
        quarters = series.reshape(samples, 4, -1).mean(axis=2)
        drift = quarters @ [-1, -1, 1, 1] / 2
        # Equilibrated chains fail this once in 5000 times.
        if (
            abs(drift.mean())
            > stdtrit(samples - 1, 1 - 1e-4) * drift.std(ddof=1) / samples**0.5 + 1e-12
        ):
            return f"{name} still drifts"
        if quarters.var(axis=1, ddof=1).mean() > 0.4 * noise:
            return f"{name} changes too slowly to be averaged"
        # Different training sets may rightly disagree.
        if annealed and series.mean(axis=1).var(ddof=1) > 0.4 * noise:
            return f"the samples disagree on {name}"
    return None


def _warn(loads: Floats, faults: list[str | None]) -> None:
    found = [
        f"at alpha = {a:g} {fault}" for a, fault in zip(loads.flat, faults, strict=True) if fault
    ]
    if found:
        warnings.warn(
            f"The simulation has not equilibrated at {len(found)} of {len(faults)} loads: "
            f"{'; '.join(found[:3])}. Raise steps, or try the other start. "
            "See .equilibrated for which.",
            ConvergenceWarning,
            stacklevel=3,
        )
