"""A search on a fine grid of the control, for states that lie on no known arc.

A phase may exist only in a narrow window, and meet no other branch. Continuation cannot reach it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from statmech_jax.core.problem import Problem
from statmech_jax.phases.branches.graph import Arc
from statmech_jax.phases.branches.network import Network
from statmech_jax.phases.branches.seeds import Overview, Seed, overview, position, search_at
from statmech_jax.phases.branches.starts import is_state
from statmech_jax.phases.continuation.corrector import axis
from statmech_jax.phases.continuation.potential import Potential
from statmech_jax.phases.continuation.stability import signature
from statmech_jax.phases.continuation.stationary import correct
from statmech_jax.solver.search.all_states import all_states, some_states
from statmech_jax.solver.search.enclosure import FEW, bounds_of

ROUGH = 1e-5  # the tolerance of a scan, whose finds are searched again
ON_ARC = 0.01  # a distance from the chords of an arc, in the metric
SAME_F = 1e-6  # relative to max(1, |f|), from a cubic between two points of an arc
MOST_PASSES = 12
FEW_STARTS = 5  # at each place, where a whole search would take many times as long as the diagram


def roughly(potential: Potential) -> Potential:
    """The same potential, with no more care than a scan needs."""
    options = replace(potential.options, tolerance=max(ROUGH, potential.tolerance))
    if _is_costly(potential.problem) and not options.starts:
        options = replace(options, starts=FEW_STARTS)
    return replace(potential, options=options)


def _is_costly(problem: Problem) -> bool:
    is_large = problem.size > FEW and not problem.is_plain_extremum
    return problem.averages.present or bool(problem.matrices) or is_large


def _has_wide_basins(potential: Potential) -> bool:
    """Whether it is a small formula that builds no peaks, so that one round of starts will do."""
    bounds = potential.problem.size <= FEW and bounds_of(potential.problem, potential.params)
    return bool(bounds and not bounds.peaks)


def spaced(limits: np.ndarray, resolution: float) -> np.ndarray:
    """Values of which one lies in every window wider than this share of the range."""
    (lower, upper), count = limits, math.ceil(1 / resolution)
    return lower + (upper - lower) * (np.arange(count) + 1 / math.e) / count


def scan(potential: Potential, values: list[float]) -> Overview:
    """What a rough search finds at some values of the control."""
    is_light = _is_costly(potential.problem) or _has_wide_basins(potential)
    return overview(roughly(potential), values, some_states if is_light else all_states)


def grow_from_scan(network: Network, scanned: Overview) -> None:
    """Grow the network from the middle of each window whose states it does not explain."""
    potential, (seeds, values, _) = network.potential, scanned
    for _ in range(MOST_PASSES):
        seeds = [
            s for s, is_known in zip(seeds, _are_known(network, seeds), strict=True) if not is_known
        ]
        if not network.grow(search_at(potential, values[[*_middles(seeds)]])):
            return


def _middles(seeds: list[Seed]) -> Iterator[int]:
    """The index in the middle of each run of seeds, and of each run of those that are the best."""
    for some in (seeds, [seed for seed in seeds if seed.best]):
        yield from _middles_of(np.unique([seed.index for seed in some]))


def _middles_of(indices: np.ndarray) -> Iterator[int]:
    for run in np.split(indices, 1 + np.flatnonzero(np.diff(indices) > 1)):
        yield from run[len(run) // 2 :][:1].tolist()


def stepped_over(network: Network, scanned: Overview) -> list[float]:
    """Values at which a stable arc is not stable, in windows that lie between two of its points.

    They are sought in the middle of each run of values at which the scan has not met the arc.
    """
    potential, (seeds, rows, _), found = network.potential, scanned, []
    indices, values = np.array([seed.index for seed in seeds], int), rows[:, 0]
    for arc in (arc for arc in network.arcs if arc.stable):
        is_unseen = (arc.values[0] < values) & (values < arc.values[-1])
        is_unseen[indices[_lie_on(arc, seeds)]] = False
        for value in values[[*_middles_of(np.flatnonzero(is_unseen))]].tolist():
            z, level = arc.guess(value), arc.segment(value)[0].level
            point = correct(potential, z, arc.active, level, axis(z.size, -1))
            if point and not (signature(potential, point).stable and is_state(potential, point)):
                found.append(value)
    return found


def _are_known(network: Network, seeds: list[Seed]) -> Bool[np.ndarray, " seeds"]:
    """Which lie on a stable arc or, with the same f, on its image under a symmetry."""
    is_known = np.zeros(len(seeds), bool)
    f, values = np.array([(seed.f, seed.controls[0]) for seed in seeds]).reshape(-1, 2).T
    for arc in (arc for arc in network.arcs if arc.stable):
        is_alike = _lie_on(arc, seeds)
        if network.potential.problem.is_ranked:
            is_alike |= abs(f - _free_energy(arc, values)) < SAME_F * np.maximum(1, abs(f))
        is_known |= is_alike & (arc.values[0] <= values) & (values <= arc.values[-1])
    return is_known


def _lie_on(arc: Arc, seeds: list[Seed]) -> Bool[np.ndarray, " seeds"]:
    """Which lie close to its chords."""
    potential = arc.potential
    zs = np.reshape([position(potential, seed) for seed in seeds], (-1, potential.n + 1))
    along = np.array([(p.z, potential.box.width(p.z)) for p in arc.points])
    at_seeds = np.apply_along_axis(lambda a: np.interp(zs[:, -1], arc.values, a), 0, along)
    return np.all(abs(zs - at_seeds[:, 0]) < ON_ARC * at_seeds[:, 1], axis=1)


def _free_energy(arc: Arc, values: np.ndarray) -> np.ndarray:
    """Hermite's cubic through f and its slope. An arc may repeat a value of the control."""
    f, slope = np.array([(point.f, point.slope) for point in arc.points]).T
    i = np.searchsorted(arc.values, values).clip(1, len(f) - 1)
    with np.errstate(all="ignore"):
        width, rise = arc.values[i] - arc.values[i - 1], f[i] - f[i - 1]
        t = (values - arc.values[i - 1]) / width
        bend = (1 - t) * (width * slope[i - 1] - rise) - t * (width * slope[i] - rise)
        return f[i - 1] + t * rise + t * (1 - t) * bend
