"""Phases that meet no edge of a diagram, down to the width that its resolution promises."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth, log_uniform


def level(xp: Any, T: Any, p: Any, centre: Any, width: Any, angle: Any) -> Any:
    """1 on an ellipse whose axes are `width` long, and less inside."""
    x, y, cos, sin = T - centre[0], p - centre[1], xp.cos(angle), xp.sin(angle)
    return 4 * (((cos * x + sin * y) / width[0]) ** 2 + ((cos * y - sin * x) / width[1]) ** 2)


@sm.model(m=sm.Min(), centre=sm.Control(shape=2), width=sm.Control(shape=2))
def landau(
    m: Array, T: Array, p: Array, centre: Array, width: Array, angle: Array, b: Array
) -> Any:
    """Ordered inside the ellipse. The transition is of first order if b < 0."""
    a = 3 * jnp.minimum(b, 0) ** 2 / 16 + (level(jnp, T, p, centre, width, angle) - 1) / 10
    return a * m**2 / 2 + b * m**4 / 4 + m**6 / 6


def draw(rng: np.random.Generator, count: int, least: float, turn: float) -> Controls:
    """Ellipses within the unit square, up to three times as long as they are wide."""
    narrow = log_uniform(rng, least, 0.1, count)
    width = np.column_stack([narrow, narrow * rng.uniform(1, 3, count)])
    return {
        "centre": 0.5 + (1 - width[:, 1:]) * rng.uniform(-0.5, 0.5, (count, 2)),
        "width": width,
        "angle": rng.uniform(0, turn, count),
        "b": rng.choice([-1.0, 1.0], count) * rng.uniform(0.5, 2, count),
    }


def window(model: sm.Model, **controls: Any) -> tuple[list[float], float, bool]:
    """Where `branches` enters and leaves the phase, along a line through its centre."""
    diagram = sm.branches(model, "T", (0, 1), p=controls["centre"][1], **controls)
    found = [t for t in diagram.transitions if t.kind != "spinodal"]
    is_sure = all(t.converged for t in found) and all(b.complete for b in diagram.branches)
    values = [t.value for t in found] if len(found) == 2 else [np.nan] * 2
    return values, max((t.error for t in found), default=0), is_sure


def island(model: sm.Model, **controls: Any) -> tuple[list[float], float, bool]:
    """How far the lines of `phase_diagram` lie off the ellipse, and how often they go round it."""
    plane = sm.phase_diagram(model, {"T": (0, 1), "p": (0, 1)}, **controls)
    lines = [line for line in plane.lines if line.kind != "spinodal"]
    centre, width, angle = (controls[name] for name in ("centre", "width", "angle"))
    off, turns, error = 0.0, 0.0, 0.0
    for line in lines:
        T, p = np.asarray(line["T"]), np.asarray(line["p"])
        off = max(off, abs(level(np, T, p, centre, width, angle) - 1).max() * width[0] / 4)
        turns += np.ptp(np.unwrap(np.arctan2(p - centre[1], T - centre[0]))) / (2 * np.pi)
        error = max(error, *(np.max(e) for e in line.error.values()))
    return [off, float(0.99 < turns < 1.1)], error, all(line.complete for line in lines)


def known(*values: np.ndarray) -> Truth:
    """The truth that has these values."""
    states = np.stack(values, -1)[:, None]
    return Truth(states, np.zeros(states.shape[:2]), has_free_energy=False)


WINDOWS = Family(
    name="windows",
    model=landau,
    variables=("begins", "ends"),
    draw=lambda rng, count: draw(rng, count, least=0.002, turn=0),
    truth=lambda _, centre, width, **__: known(
        *(centre[:, 0] + s * width[:, 0] for s in (-0.5, 0.5))
    ),
    ask=window,
    points=200,
    most_unconverged=0.05,
)
ISLANDS = Family(
    name="islands",
    model=landau,
    variables=("off", "is_closed"),
    draw=lambda rng, count: draw(rng, count, least=0.02, turn=np.pi),
    truth=lambda _, b, **__: known(0 * b, 0 * b + 1),
    ask=island,
    points=60,
    most_unconverged=0.05,
)
