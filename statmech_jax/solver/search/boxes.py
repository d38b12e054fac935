"""Starts from bounds: a beam search of branch and bound, for states that no start has reached.

The domain is halved along one axis after another. A box is dropped if its `enclosure` shows that it
holds no better f than the best state's, or no stationary point. Of the others, those with the
lowest bounds are kept. A narrow well shows in the bound of every box that holds it, so they close
in on it as no sampling would. In a min–max a second beam holds the outer variables, and looks for
a better inner extremum.

Boxes are halved in t = tanh(ln r / 8), which is about linear in the middle of a domain.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from statmech_jax._jax.arrays import Array, Index, fori_loop, namespace, select, while_loop
from statmech_jax._jax.sharing import shared
from statmech_jax.bounds.peaks import NARROWEST
from statmech_jax.core.problem import nesting
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.results import free_energy
from statmech_jax.solver.search.corners import CORNERS, find_corners
from statmech_jax.solver.search.enclosure import FEW, Bounds, Enclosure

BOX_LEADS, LEADS = 5, CORNERS + 2  # the boxes that become starts, and with corners all leads
REACH, MIDDLE, INSIDE = 0.998, 0.4, 0.99  # in t: to r = 1e12, to 30, and to 1e9
OFFSET = 0.2  # the most by which the first box lies off the centre, so that rounds cut elsewhere
WIDTHS = (8, 16, 24, 32, 32, 4)  # of a beam, by its number of axes
WIDE = (8, 16, 48, 96, 160)  # beside the `NARROWEST` peaks, where bounds of f do not rank the boxes
NARROW = 4  # the factor by which it is narrower for a formula that builds no peaks
HALVINGS = 4  # of each of `FEW` axes in one stage
STAGES = (4, 12)  # the least, and the most, which end near the spacing of floats
SPREADS = (1e-6, 1e-2)  # over the size of f, that ask for another: in a new box, and beside a state
ROUGH_HALVINGS, DEPTHS = 6, (64, 256)  # of each of more axes, and the limits on them all together
MOST = 512  # axes, beyond which few would be halved at all
NEAR = 12  # half-widths around a state, within which bounds cannot rule out another
STEEP = 2.0  # times the gentlest box of a beam
DRAWS = 16  # of the offset and the order of the axes: the rounds take them in turn

Centres = Float[Array, "scalars boxes points"]
PerBox = Float[Array, "boxes points"]


class Incumbent(NamedTuple):
    """What is known at each point.

    Attributes:
        r: The position of the best state.
        f: Its f with the sign of a minimum, which is infinite if there is no state.
        margin: A difference from that which means something.
        states: The positions of some states, and then NaN.
    """

    r: Float[Array, "points scalars"]
    f: Float[Array, " points"]
    margin: Float[Array, " points"]
    states: Float[Array, "points states scalars"]


class Leads(NamedTuple):
    """What the boxes have found at each point.

    Attributes:
        r: Where to begin more starts, and NaN for those that are not needed.
        f: With the sign of a minimum, a value that refutes every worse state. It may be infinite.
        is_proof: Whether the bounds alone have dropped every box, so that no state is better.
    """

    r: Float[Array, "points leads scalars"]
    f: Float[Array, " points"]
    is_proof: Bool[Array, " points"]

    @staticmethod
    def none(r: Float[Array, "points scalars"]) -> "Leads":
        """No lead, at as many points."""
        xp, (points, size) = namespace(r), r.shape
        none = xp.full((points, LEADS, size), np.nan)
        return Leads(none, xp.full(points, np.inf), xp.zeros(points, bool))

    @property
    def exist(self) -> Bool[Array, " points"]:
        """Where there is one."""
        return namespace(self).any(self.r[..., 0] > 0, 1)


class _Boxes(NamedTuple):
    """Some boxes of one size. One with an infinite `score` only holds a place.

    They `are_all` if none has yet been left out for lack of room.
    Their `spread` is that of `Enclosure`, or 0 if they lie at an end.
    """

    t: Centres
    half_width: Float[Array, "scalars 1 points"]
    score: PerBox
    are_all: Bool[Array, " points"]
    spread: PerBox


def find_leads(
    landscape: Landscape, bounds: Bounds, best: Incumbent, number: Int[Array, " points"]
) -> Leads:
    """Those for the round with this `number`."""
    xp, problem = namespace(best, number), landscape.problem
    count = LEADS - CORNERS if problem.size > FEW else BOX_LEADS
    found = Leads.none(best.r)
    found, rest = found._replace(r=found.r[:, :count]), found.r[:, count:]
    if problem.size <= MOST:
        found = _Beam(landscape, bounds, best, number, first=0).leads(count)
    if problem.size > FEW:
        rest = find_corners(landscape, bounds, number)
    elif len(levels := nesting(problem.sense)) == 2 and problem.sense.all():
        rest, f, _ = _Beam(landscape, bounds, best, number, first=levels[1]).leads(LEADS - count)
        found = found._replace(f=f)
    r = xp.concatenate([found.r, rest], 1)
    if problem.is_matrix_free:  # a round is so dear that a lead must be better from the start
        lanes = landscape.take(xp.arange(r.shape[0] * LEADS) // LEADS)
        f = problem.outer_sense * free_energy(lanes, r.reshape(-1, problem.size).T)
        r = xp.where(f.reshape(-1, LEADS, 1) < best.f[:, None, None], r, np.nan)
    return found._replace(r=r)


@dataclass(frozen=True)
class _Beam:
    """A search of the scalars from `first` on. Any before that stay where they are in `best`."""

    landscape: Landscape
    bounds: Bounds
    best: Incumbent
    number: Int[Array, " points"]
    first: int

    def leads(self, count: int) -> Leads:
        """The most promising boxes at the end, unless they only surround a known state."""
        xp, problem = namespace(self.best), self.landscape.problem
        best, last = self.best, self._descend()
        is_kept = last.score < np.inf
        at_centre = self._enclosure(last.t, 0.0, is_kept).f
        is_better = self._gain(*at_centre[::-1]) > best.margin
        refutes = is_kept & is_better & self._may_refute
        score = xp.where(refutes | (is_kept & self._are_new(last)), last.score, np.inf)
        t, _, score, *_ = _lowest(min(count, len(score)), last._replace(score=score))
        r = xp.where(score < np.inf, _position(t), np.nan).T
        r = xp.pad(r, ((0, 0), (0, count - len(score)), (0, 0)), constant_values=np.nan)
        f = xp.where(refutes, -np.inf if self.first else at_centre.high, np.inf).min(0)
        is_open = (score < np.inf).any(0) | (is_kept.any(0) & (problem.size > FEW))
        if problem.averages.present:
            return Leads.none(best.r)._replace(r=r)
        return Leads(r, f, last.are_all & ~is_open & problem.is_plain_extremum)

    @property
    def _may_refute(self) -> Array:
        """Whether f at a centre does, if it is better. At an end, that of a state is a limit."""
        is_inside = namespace(self.best).all(abs(_coordinate(self.best.r)) < INSIDE, 1)
        return is_inside & bool(self.first) | self.landscape.problem.is_plain_extremum

    def _descend(self) -> _Boxes:
        xp, problem = namespace(self.best, self.number), self.landscape.problem
        axes = problem.size - self.first
        is_wide = self.bounds.peaks & {*NARROWEST} and not problem.is_plain_extremum
        widths = WIDE if is_wide and not problem.averages.present else WIDTHS
        width = widths[min(axes - 1, FEW)] // (1 if self.bounds.peaks else NARROW)
        depth = axes * HALVINGS if axes <= FEW else int(np.clip(axes * ROUGH_HALVINGS, *DEPTHS))
        draws = _draws(problem.size, self.first)
        turns, offset = (xp.asarray(table)[:, None, self.number % DRAWS] for table in draws)

        def halved(k: Index, now: _Boxes) -> _Boxes:
            step = xp.where(turns == k % axes, now.half_width / 2, 0)
            t, half_width = xp.concatenate([now.t + step, now.t - step], 1), now.half_width - step
            score, spread = self._scores(t, half_width, xp.tile(now.score < np.inf, (2, 1)))
            return _lowest(width, _Boxes(t, half_width, score, now.are_all, spread))

        score = xp.where(np.arange(width)[:, None] == 0, 0 * offset[0], np.inf)
        t = xp.where(turns < 0, _coordinate(self.best.r.T)[:, None], offset) + xp.zeros_like(score)
        whole = _Boxes(t, xp.where(turns < 0, 0.0, 1 + OFFSET), score, score[0] == 0, score)
        halve = halved if xp is np else shared(halved, 0, whole)
        stage = partial(fori_loop, 0, depth, halve)
        return self._until_resolved(stage, whole) if axes <= FEW else stage(whole)

    def _until_resolved(self, stage: Callable[[_Boxes], _Boxes], whole: _Boxes) -> _Boxes:
        """The boxes after enough stages that none holds a needle, or a close pair of roots."""
        xp = namespace(whole)

        def deeper(now: tuple[Array, Array, _Boxes]) -> tuple[Array, Array, _Boxes]:
            done, goes_on, after = xp.asarray(now[0] + 1), now[1], stage(now[2])
            allowed = xp.where(self._are_new(after), *SPREADS) * (1 + abs(self.best.f))
            is_rough = (after.spread > allowed).any(0) & (done < STAGES[1])
            return done, goes_on & (is_rough | (done < STAGES[0])), select(goes_on, after, now[2])

        return while_loop(lambda now: now[1].any(), deeper, (xp.asarray(0), whole.are_all, whole))[
            2
        ]

    def _are_new(self, boxes: _Boxes) -> Bool[Array, "boxes points"]:
        """Which lie apart from all known states."""
        known = _coordinate(self.best.states.T)[:, :, None].clip(-REACH, REACH)
        is_close = abs(boxes.t[:, None] - known) <= NEAR * boxes.half_width[:, None]
        return ~namespace(boxes).any(is_close[self.first :].all(0), 0)

    def _scores(self, t: Centres, half_width: Array, exists: Array) -> tuple[PerBox, PerBox]:
        """The lower, the more promising, and infinite if a box is dropped; and `_Boxes.spread`."""
        xp, problem = namespace(t), self.landscape.problem
        found = self._enclosure(t, half_width, exists)
        outward = (abs(t) - half_width)[self.first :].max(0)
        is_kept = exists & (outward < REACH) & found.may_rest[self.first :].all(0)
        gain = self._gain(*found.f) if problem.is_ranked else xp.nan_to_num(found.steepness)
        is_kept &= gain > self.best.margin
        score = 1 / (1 + gain) + 1e-12 * abs(t).sum(0)  # of equal ones, the more central
        if not (problem.is_plain_extremum or problem.is_equations or self.first):
            # At a saddle any large box seems to gain, so those with a narrow feature come first.
            score += found.steepness < STEEP * xp.where(is_kept, found.steepness, np.inf).min(0)
        # Far out a bound is often so loose that it hides all else, so only one such box competes.
        is_far = outward > MIDDLE
        score += 2 * (is_far & (score > xp.where(is_kept & is_far, score, np.inf).min(0)))
        spread = xp.where(is_kept & (outward < INSIDE), found.spread, 0)
        return xp.where(is_kept, score, np.inf), spread

    def _gain(self, low: PerBox, high: PerBox) -> PerBox:
        """The most by which an f between these bounds is better than the best state's."""
        return high - self.best.f if self.first else self.best.f - low

    def _enclosure(self, t: Centres, half_width: Array | float, exists: Array) -> Enclosure:
        """That of the boxes that exist. NumPy skips the others, which most of a beam soon is."""
        xp, (size, boxes, points) = namespace(t), t.shape
        lanes = place = xp.arange(boxes * points)
        if xp is np:
            is_wanted = exists.ravel() | (lanes == 0)
            lanes, place = lanes[is_wanted], is_wanted.cumsum() - 1
        some = lambda a, which: a[..., which] if xp is np else a
        corners = (_position(some((t + s * half_width).reshape(size, -1), lanes)) for s in (-1, 1))
        found = self.landscape.take(lanes % points).map(self.bounds.enclosure, *corners)
        return jax.tree.map(lambda a: some(a, place).reshape(*a.shape[:-1], boxes, points), found)


def _lowest(count: int, boxes: _Boxes) -> _Boxes:
    """Those with the lowest scores, in order."""
    xp, score, place = namespace(boxes), boxes.score, np.arange(len(boxes.score))[:, None]
    if xp is np:
        order = score.argsort(0, stable=True)[:count]
    else:  # XLA would sort one point at a time
        is_behind = xp.where(
            place[:, None] > place, score[:, None] >= score, score[:, None] > score
        )
        rank = is_behind.sum(1, dtype=np.int32)
        order = xp.where(rank == place[:count, None], place, 0).sum(1, dtype=np.int32)
    t = xp.take_along_axis(boxes.t, order[None], 1)
    are_all = boxes.are_all & ((score < np.inf).sum(0) <= count)
    score, spread = (xp.take_along_axis(each, order, 0) for each in (score, boxes.spread))
    return _Boxes(t, boxes.half_width, score, are_all, spread)


def _position(t: Array) -> Array:
    t = t.clip(-REACH, REACH)
    return namespace(t).square(((1 + t) / (1 - t)) ** 2)


def _coordinate(r: Array) -> Array:
    root = namespace(r).sqrt(namespace(r).sqrt(r))
    return (root - 1) / (root + 1)


@lru_cache
def _draws(size: int, first: int) -> tuple[np.ndarray, Float[np.ndarray, "scalars draws"]]:
    """When each axis has its turn, which is -1 for one that is held, and its offset."""
    random = np.random.RandomState(size)
    turns = random.random_sample((size - first, DRAWS)).argsort(0)
    offsets = random.uniform(-OFFSET, OFFSET, (size, DRAWS))
    return np.pad(turns, ((first, 0), (0, 0)), constant_values=-1), offsets
