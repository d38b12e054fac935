"""Comparisons of free energies: which state wins, and where two arcs cross."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy  # its submodules load on first use

from statmech_jax.phases.graph import Arc, find_zero
from statmech_jax.phases.landscape import Landscape, Point

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(6)


def difference(land: Landscape, a: Point, b: Point) -> tuple[float, float]:
    """f of `b` less f of `a`, with `b` moved to the controls of `a`, and its uncertainty."""
    chord = b.z - a.z
    shift = float(b.grad[land.n :] @ chord[land.n :])
    change, noise = b.f - a.f - shift, a.f_noise + b.f_noise
    near = (np.abs(chord) <= 0.1 * np.minimum(land.box.size(a.z), land.box.size(b.z))).all()
    if near and abs(change) < 1e7 * noise:
        # Between close states the gradient's integral keeps digits that the values cancel.
        level = max(a.level, b.level)
        slopes = [land.evaluate(a.z + chord * (t + 1) / 2, a.held, level).grad for t in _NODES]
        integral = float(_WEIGHTS @ np.array(slopes) @ chord / 2) - shift
        finer = float(np.maximum(a.noise, b.noise) @ np.abs(chord)) + 1e-15 * abs(shift)
        if finer < noise and abs(integral - change) <= 4 * noise:
            return integral, finer
    return change, noise


def winner(land: Landscape, states: list[Point]) -> Point:
    """The equilibrium among admissible states, by the nesting of the variables."""

    def beats(a: Point, b: Point, sense: int) -> bool:
        change, noise = difference(land, a, b)
        if abs(change) > noise:
            return sense * change > 0
        apart = np.flatnonzero(np.abs(a.z - b.z) > 1e-9 * land.box.size(a.z))
        return bool(apart.size and a.z[apart[0]] > b.z[apart[0]])

    def decide(states: list[Point], start: int) -> Point:
        sense = land.chart.sense
        if len(states) == 1 or start == land.n:
            return states[0]
        stop = next((i for i in range(start, land.n) if sense[i] != sense[start]), land.n)
        groups: list[list[Point]] = []
        for state in states:
            slack = (1e-9 * land.box.size(state.z) + 4 * state.error)[start:stop]
            shared = (g for g in groups if (np.abs(g[0].z - state.z)[start:stop] <= slack).all())
            if group := next(shared, None) if stop < land.n else None:
                group.append(state)
            else:
                groups.append([state])
        best, *rivals = (decide(group, stop) for group in groups)
        for rival in rivals:
            best = rival if beats(rival, best, sense[start]) else best
        return best

    return decide([s for s in states if not _is_dethroned(land, s, states)] or states, 0)


def _is_dethroned(land: Landscape, state: Point, states: list[Point]) -> bool:
    """Whether another state's innermost variables do better, so that its own extremum is local."""
    sense = land.chart.sense
    turns = np.flatnonzero(np.diff(sense)) + 1
    if not turns.size:
        return False
    mixed = (np.r_[state.z[: turns[-1]], s.z[turns[-1] :]] for s in states if s is not state)
    gains = (sense[-1] * (state.f - land.evaluate(z, state.held, state.level).f) for z in mixed)
    return any(np.inf > gain > 1e3 * state.f_noise + 1e-9 * abs(state.f) for gain in gains)


@dataclass(frozen=True, eq=False)
class Crossing:
    """A value of the control at which the states of two arcs have the same f."""

    arcs: tuple[Arc, Arc]
    states: tuple[Point, Point]
    value: float
    error: float


def crossings(land: Landscape, first: Arc, second: Arc) -> list[Crossing]:
    """Every crossing of the two arcs, with those on a limit of the control."""
    lower, upper = max(first.values[0], second.values[0]), min(first.values[-1], second.values[-1])
    if not lower < upper:
        return []

    def gap(value: float) -> tuple[float, float]:
        return difference(land, first.at(value), second.at(value))

    def crossing(value: float) -> Crossing:
        a, b = first.at(value), second.at(value)
        change, noise = difference(land, a, b)
        error = (abs(change) + noise) / max(abs(a.grad[-1] - b.grad[-1]), 1e-300)
        return Crossing((first, second), (a, b), value, min(float(error), upper - lower))

    # Interpolation only proposes where to look: between turning points the gap is monotone.
    grid = np.unique(np.clip(np.concatenate([first.values, second.values]), lower, upper))
    estimate, slope = (_energy(second)(grid, nu) - _energy(first)(grid, nu) for nu in (0, 1))
    turns = np.flatnonzero((estimate[:-1] * estimate[1:] <= 0) | (slope[:-1] * slope[1:] <= 0))
    checks = {lower, upper, *grid[turns], *grid[turns + 1]}
    for i in turns[slope[turns] * slope[turns + 1] < 0]:
        checks.add(grid[i] + (grid[i + 1] - grid[i]) * slope[i] / (slope[i] - slope[i + 1]))
    found, signs = [], []
    for value in sorted(checks):
        change, noise = gap(value)
        if abs(change) > noise:
            signs.append((value, change > 0))
        elif (
            value in land.box.limits
            and land.box.distance(first.at(value).z, second.at(value).z) > 1e-3
        ):
            found.append(crossing(value))
    for (a, was), (b, is_now) in pairwise(signs):
        if was != is_now:
            at = lambda t, a=a, b=b: min(a + t * (b - a), b)
            tolerance = 1e-16 * max(abs(a), abs(b)) / (b - a)
            found.append(crossing(at(find_zero(lambda t, at=at: gap(at(t))[0], tolerance))))
    return found


def _energy(arc: Arc) -> "scipy.interpolate.CubicHermiteSpline":
    values, kept = np.unique(arc.values, return_index=True)
    f, slope = np.array([(p.f, p.grad[-1]) for p in arc.points])[kept].T
    return scipy.interpolate.CubicHermiteSpline(values, f, np.nan_to_num(slope))
