"""Where the later rounds of a search begin, given what the earlier ones have found."""

from collections.abc import Callable
from functools import lru_cache

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from statmech_jax._jax.arrays import Array, Index, fori_loop, namespace, select_rows
from statmech_jax.core.options import STARTS
from statmech_jax.core.problem import Problem
from statmech_jax.core.refinement import CHEAPEST
from statmech_jax.solver.inputs import Request
from statmech_jax.solver.landscape import Landscape, lanes_last
from statmech_jax.solver.results import free_energy
from statmech_jax.solver.search.boxes import BOX_LEADS, Incumbent, Leads, find_leads
from statmech_jax.solver.search.enclosure import Bounds, bounds_of
from statmech_jax.solver.search.rounds import MOST_ROUNDS, WIDEST, Tally
from statmech_jax.solver.search.starts import latin_hypercubes, moderated

REACHES = (2.0, 1.0, 3.0, 1.5, 1.25, 4.0, 1.5)  # of the starts over the whole domain: see `starts`
OVERHANG = 0.1  # the share of their range by which starts may lie beyond the known states
MIRRORED = (0.15, 0.5, 0.3, 1.0)  # the shares of the best state's scalars that a start turns over
NARROW = 0.1  # a range of ln r in which there is no room for another state
SAMPLES, SAMPLES_WITH_AVERAGES = 64, 16  # of f, for each start over the whole domain
MOST_NUMBERS = 2**17  # in the draws for one start of all rounds
KIND = np.arange(STARTS) % 3  # of each start: anywhere, among the known states, beside the best
LEAD_OF_A_START = KIND * BOX_LEADS + (np.arange(STARTS) - 1) // 3  # the one that takes its place

PerStart = Float[Array, "points starts scalars"]


def leads_of(
    problem: Problem, request: Request, best: Incumbent, number: Int[Array, " points"]
) -> Leads:
    """Where boxes lead the round with this `number`. A model without bounds has no leads."""
    if not (bounds := _bounds(problem, request)):
        return Leads.none(best.r)
    return find_leads(_landscape(problem, request), bounds, best, number)


def is_led(problem: Problem, request: Request) -> bool:
    """Whether boxes search this model."""
    return _bounds(problem, request) is not None


def _bounds(problem: Problem, request: Request) -> Bounds | None:
    one = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), request.points.controls
    )
    return bounds_of(problem, one | request.shared)


def best_samples(problem: Problem, request: Request, number: Int[Array, " points"]) -> PerStart:
    """For each lead that is missing, the best of some samples. A deep well draws them."""
    xp, points = namespace(number), len(number)
    pool = xp.asarray(_draws(problem.size)[0].reshape(-1, problem.size))
    landscape = _landscape(problem, request).take(xp.arange(points * BOX_LEADS) // BOX_LEADS)
    each = SAMPLES_WITH_AVERAGES if problem.averages.present else SAMPLES
    first = each * (BOX_LEADS * number[:, None] + np.arange(BOX_LEADS)).ravel()

    def compare(k: Index, best: tuple[Array, Array]) -> tuple[Array, Array]:
        r = pool[(first + k) % len(pool)]
        f = problem.sense[0] * free_energy(landscape, r.T)
        return select_rows(xp.isfinite(f) & (f < best[1]), (r, f), best)

    none = pool[first % len(pool)], xp.full(points * BOX_LEADS, np.inf)
    return fori_loop(0, each, compare, none)[0].reshape(points, BOX_LEADS, problem.size)


def _landscape(problem: Problem, request: Request) -> Landscape:
    shared = problem.constants | request.shared
    return Landscape(problem, lanes_last(request.points.controls), shared, CHEAPEST)


def next_starts(
    problem: Problem,
    request: Request,
    tally: Tally,
    leads: Leads,
    skipped: Int[Array, " points"] | int = 0,
    scan: Callable[..., PerStart] = best_samples,
) -> PerStart:
    """The best state, then in turn: anywhere, among the known states, and beside the best.

    They are the starts of the next round, or of the one after `skipped` more. The `leads` take the
    place of some. `scan` does the work of `best_samples`.
    """
    xp, number, kind = namespace(tally), tally.rounds + skipped, KIND[:, None]
    samples, *others = _draws(problem.size)
    samples = moderated(problem, samples.T).T if problem.is_matrix_free else samples
    samples, share, mirrored = map(xp.asarray, (samples, *others))
    draw = number % len(samples)
    anywhere, known = samples[draw], (xp.clip(tally.best.r, *WIDEST), tally.low, tally.high)
    best, low, high = (xp.log(r)[:, None] for r in known)
    has_room = high - low > NARROW
    among = xp.where(has_room, xp.exp(low + (high - low) * share[draw]), anywhere)
    turned = xp.where(has_room, xp.exp(low + high - best), anywhere)
    beside = xp.where(mirrored[draw], turned, known[0][:, None]) if problem.size > 1 else among
    r = xp.where(kind == 0, anywhere, xp.where(kind == 1, among, beside))
    sources = [scan(problem, request, number)] if problem.is_plain_extremum else []
    for led in (*sources, leads.r):
        place = LEAD_OF_A_START.clip(max=led.shape[1] - 1)
        r = xp.where((place == LEAD_OF_A_START)[:, None] & (led[:, place] > 0), led[:, place], r)
    return xp.where((np.arange(STARTS) == 0)[:, None], tally.best.r[:, None], r)


@lru_cache
def _draws(size: int) -> tuple[np.ndarray, np.ndarray, Bool[np.ndarray, "rounds starts scalars"]]:
    """For each round and start: a position, a share of the known range, and which scalars turn."""
    shape, random = (
        (min(MOST_ROUNDS + 1, MOST_NUMBERS // size), STARTS, size),
        np.random.RandomState(0),
    )
    # Each kind of start is spread evenly by itself.
    cubes = latin_hypercubes(shape[0] * 3, -(-STARTS // 3), size)
    u = cubes.reshape(shape[0], 3, -1, size).swapaxes(1, 2).reshape(shape[0], -1, size)[:, :STARTS]
    reach = np.resize(REACHES, shape[0])[:, None, None]
    chance = random.random_sample(shape)
    mirrored = chance < np.resize(MIRRORED, STARTS)[:, None]
    mirrored |= chance == chance.min(-1, keepdims=True)
    return np.exp(np.sinh(reach * (2 * u - 1))), u + OVERHANG * (2 * u - 1), mirrored
