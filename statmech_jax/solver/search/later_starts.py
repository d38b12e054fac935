"""Where the later rounds of a search begin, given what the earlier ones have found."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from statmech_jax._jax.arrays import Array, Index, fori_loop, namespace, select_rows
from statmech_jax.core.options import STARTS
from statmech_jax.core.problem import Problem
from statmech_jax.core.refinement import CHEAPEST
from statmech_jax.solver.inputs import Request
from statmech_jax.solver.landscape import Landscape, lanes_last
from statmech_jax.solver.results import free_energy
from statmech_jax.solver.search.rounds import MOST_ROUNDS, WIDEST, Tally
from statmech_jax.solver.search.starts import latin_hypercubes

REACHES = (2.0, 1.0, 3.0, 1.5, 1.25, 4.0, 1.5)  # of the starts over the whole domain: see `starts`
OVERHANG = 0.1  # the share of their range by which starts may lie beyond the known states
MIRRORED = (0.15, 0.5, 0.3, 1.0)  # the shares of the best state's scalars that a start turns over
NARROW = 0.1  # a range of ln r in which there is no room for another state
SAMPLES, SAMPLES_WITH_AVERAGES = 64, 16  # of f, for each start over the whole domain
KIND = np.arange(STARTS) % 3  # of each start: anywhere, among the known states, beside the best

PerStart = Float[Array, "points starts scalars"]


def best_samples(
    problem: Problem,
    request: Request,
    pool: Float[Array, "samples scalars"],
    number: Int[Array, " points"],
) -> PerStart:
    """For each start that may lie anywhere, the best of some samples. A deep well draws them."""
    xp, count, points = namespace(number), (STARTS - 1) // 3, len(number)
    shared = problem.constants | request.shared
    landscape = Landscape(problem, lanes_last(request.points.controls), shared, CHEAPEST)
    landscape = landscape.take(xp.arange(points * count) // count)
    each = SAMPLES_WITH_AVERAGES if problem.averages.present else SAMPLES
    first = each * (count * number[:, None] + np.arange(count)).ravel()

    def compare(k: Index, best: tuple[Array, Array]) -> tuple[Array, Array]:
        r = pool[(first + k) % len(pool)]
        f = problem.sense[0] * free_energy(landscape, r.T)
        return select_rows(xp.isfinite(f) & (f < best[1]), (r, f), best)

    none = pool[first % len(pool)], xp.full(points * count, np.inf)
    return fori_loop(0, each, compare, none)[0].reshape(points, count, problem.size)


def next_starts(
    problem: Problem,
    request: Request,
    tally: Tally,
    skipped: ArrayLike = 0,
    scan: Callable[..., PerStart] = best_samples,
) -> PerStart:
    """The best state, then in turn: anywhere, among the known states, and beside the best.

    They are the starts of the next round, or of the one after `skipped` more. `scan` does the work
    of `best_samples`.
    """
    xp, number, kind = namespace(tally), tally.rounds + skipped, KIND[:, None]
    samples, share, mirrored = (xp.asarray(table) for table in _draws(problem.size))
    anywhere, known = samples[number], (xp.clip(tally.best.r, *WIDEST), tally.low, tally.high)
    best, low, high = (xp.log(r)[:, None] for r in known)
    has_room = high - low > NARROW
    among = xp.where(has_room, xp.exp(low + (high - low) * share[number]), anywhere)
    turned = xp.where(has_room, xp.exp(low + high - best), anywhere)
    beside = xp.where(mirrored[number], turned, known[0][:, None]) if problem.size > 1 else among
    r = xp.where(kind == 0, anywhere, xp.where(kind == 1, among, beside))
    if problem.is_plain_extremum:
        scanned = scan(problem, request, samples.reshape(-1, problem.size), number)
        r = xp.where(kind == 0, scanned[:, np.arange(STARTS) // 3 - 1], r)
    return xp.where((np.arange(STARTS) == 0)[:, None], tally.best.r[:, None], r)


@lru_cache
def _draws(size: int) -> tuple[np.ndarray, np.ndarray, Bool[np.ndarray, "rounds starts scalars"]]:
    """For each round and start: a position, a share of the known range, and which scalars turn."""
    shape, random = (MOST_ROUNDS + 1, STARTS, size), np.random.RandomState(0)
    # Each kind of start is spread evenly by itself.
    cubes = latin_hypercubes(shape[0] * 3, -(-STARTS // 3), size)
    u = cubes.reshape(shape[0], 3, -1, size).swapaxes(1, 2).reshape(shape[0], -1, size)[:, :STARTS]
    reach = np.resize(REACHES, shape[0])[:, None, None]
    chance = random.random_sample(shape)
    mirrored = chance < np.resize(MIRRORED, STARTS)[:, None]
    mirrored |= chance == chance.min(-1, keepdims=True)
    return np.exp(np.sinh(reach * (2 * u - 1))), u + OVERHANG * (2 * u - 1), mirrored
