"""States with a tiny basin: patterns that are planted among many spins, and needles."""

from functools import cache, partial

import jax.numpy as jnp
import numpy as np
from jax import Array

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth, log_uniform
from benchmarks.correctness.plane_wells import mean_shift
from benchmarks.correctness.roots import polish

SPINS, PATTERNS, FIELD = (10, 20, 35, 50), 3, 1e-3
MOST_VARIABLES, NEEDLES, BOWL = 4, 3, 0.1
ITERATIONS = 300


@cache
def planted(form: int) -> sm.Model:
    """Spins with couplings of the order p to each pattern, and a weak field along the first."""
    spins = SPINS[form % len(SPINS)]

    @sm.model(
        m=sm.Min(-1, 1, shape=spins),
        patterns=sm.Control(shape=(PATTERNS, max(SPINS))),
        strength=sm.Control(shape=PATTERNS),
    )
    def pattern_model(m: Array, patterns: Array, strength: Array, T: Array) -> tuple:
        overlaps, p = patterns[:, :spins] @ m / spins, 3 + form // len(SPINS)
        entropy = -(sm.special.xlogx((1 + m) / 2) + sm.special.xlogx((1 - m) / 2)).mean()
        f = -strength @ overlaps**p / p - FIELD * overlaps[0] - T * entropy
        return f, {"overlaps": overlaps}

    return pattern_model


def draw_patterns(rng: np.random.Generator, count: int) -> Controls:
    """Half of the points have one pattern. T spans the transition."""
    form = np.sort(rng.integers(4 * len(SPINS), size=count))
    others = rng.uniform(0.5, 1.1, (count, PATTERNS - 1)) * rng.integers(2, size=(count, 1))
    return {
        "form": form,
        "patterns": rng.choice([-1.0, 1.0], (count, PATTERNS, max(SPINS))),
        "strength": np.column_stack([np.ones(count), others]),
        "T": rng.uniform(0.4, 1.6, count) / (3 + form // len(SPINS)),
    }


def pattern_truth(
    found: np.ndarray, form: np.ndarray, patterns: np.ndarray, strength: np.ndarray, T: np.ndarray
) -> Truth:
    """The mean-field iteration in the overlaps, from each corner, face and the centre of theirs."""
    spins = np.array(SPINS)[form.astype(int) % len(SPINS)][:, None, None]
    p, T = 3 + form.astype(int)[:, None, None] // len(SPINS), T[:, None, None]
    patterns = patterns * (np.arange(max(SPINS)) < spins)

    def fields(overlaps: np.ndarray) -> np.ndarray:
        pull = strength[:, None] * overlaps ** (p - 1) + FIELD * (np.arange(PATTERNS) == 0)
        return (pull / T).astype(overlaps.dtype) @ patterns.astype(overlaps.dtype)

    def new(overlaps: np.ndarray) -> np.ndarray:
        return np.tanh(fields(overlaps)) @ patterns.astype(overlaps.dtype).mT / spins

    corners = np.stack(np.meshgrid(*[[-1.0, 0, 1]] * PATTERNS), -1).reshape(-1, PATTERNS)
    starts = np.broadcast_to(corners, (len(T), *corners.shape)), np.nan_to_num(found)[:, None]
    overlaps = np.concatenate(starts, 1).astype(float)
    for _ in range(ITERATIONS):
        overlaps = new(overlaps)
    overlaps, stationary = polish(lambda x: x - new(x), overlaps)
    h = fields(overlaps)
    entropy = ((np.logaddexp(h, -h) - h * np.tanh(h)) * (patterns[:, :1] != 0) / spins).sum(-1)
    energy = -(strength[:, None] * overlaps**p / p).sum(-1) - FIELD * overlaps[..., 0]
    return Truth(overlaps, np.where(stationary, energy - T[..., 0] * entropy, np.inf))


def landscape(z: Array, centre: Array, width: Array, depth: Array) -> tuple[Array, Array]:
    """f and its gradient, for Gaussian wells in a bowl."""
    offset = z - centre[:, : len(z)]
    wells = depth * jnp.exp(-(offset**2).sum(1) / (2 * width**2))
    return BOWL * z @ z / 2 - wells.sum(), BOWL * z + (wells / width**2) @ offset


@cache
def needles(kind: str, form: int) -> sm.Model:
    """The minimum of `landscape` in `form` variables, stated in one of three ways."""
    controls = {
        "centre": sm.Control(shape=(NEEDLES, MOST_VARIABLES)),
        "width": sm.Control(shape=NEEDLES),
        "depth": sm.Control(shape=NEEDLES),
    }
    shown = lambda z: {"place": jnp.pad(z, (0, MOST_VARIABLES - form))}

    @sm.model(z=sm.Min(shape=form), **controls)
    def minimum(z: Array, centre: Array, width: Array, depth: Array) -> tuple:
        return landscape(z, centre, width, depth)[0], shown(z)

    @sm.model(z=sm.Min(shape=form), y=sm.Max(), **controls)
    def saddle(z: Array, y: Array, centre: Array, width: Array, depth: Array) -> tuple:
        return landscape(z, centre, width, depth)[0] - (y - z[0] / 2) ** 2, shown(z)

    @sm.equations(z=sm.Unknown(shape=form), **controls)
    def equations(z: Array, centre: Array, width: Array, depth: Array) -> dict:
        f, gradient = landscape(z, centre, width, depth)
        return {"z": z - gradient, "free_energy": f} | shown(z)

    return {"minimum": minimum, "saddle": saddle, "equations": equations}[kind]


def draw_needles(rng: np.random.Generator, count: int) -> Controls:
    """Each is deep enough to beat the bowl about half of the time."""
    form = np.sort(rng.integers(1, MOST_VARIABLES + 1, count))
    is_used = np.arange(MOST_VARIABLES) < form[:, None, None]
    return {
        "form": form,
        "centre": rng.uniform(-2, 2, (count, NEEDLES, MOST_VARIABLES)) * is_used,
        "width": log_uniform(rng, 1e-3, 0.3, count * NEEDLES).reshape(count, NEEDLES),
        "depth": rng.uniform(0.05, 0.5, (count, NEEDLES)),
    }


def needle_truth(
    found: np.ndarray, centre: np.ndarray, width: np.ndarray, depth: np.ndarray, **_: np.ndarray
) -> Truth:
    """Mean shift from each centre, and from that of the bowl."""
    starts = centre, 0 * centre[:, :1], np.nan_to_num(found)[:, None]
    return mean_shift(np.concatenate(starts, 1), centre, width, depth, BOWL, ITERATIONS)


PLANTED = Family(
    name="planted",
    model=planted,
    variables=("overlaps",),
    draw=draw_patterns,
    truth=pattern_truth,
    points=800,
    most_unconverged=0.05,
)
NEEDLES_IN_A_MINIMUM, NEEDLES_IN_A_SADDLE, NEEDLES_IN_EQUATIONS = (
    Family(
        name=f"needles-{kind}",
        model=partial(needles, kind),
        variables=("place",),
        draw=draw_needles,
        truth=needle_truth,
        points=4000,
        most_unconverged=0.05,
    )
    for kind in ("minimum", "saddle", "equations")
)
