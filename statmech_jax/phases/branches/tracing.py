"""Pseudo-arclength continuation of one arc, up to its first special point."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from statmech_jax.core.precision import EPS
from statmech_jax.phases.branches.ends import bound_node, meet_bound, meet_infinity
from statmech_jax.phases.branches.graph import SHORTEST, Node, root_between
from statmech_jax.phases.branches.starts import is_state, leave_branch_point
from statmech_jax.phases.continuation.arclength import cosine, growth, predict
from statmech_jax.phases.continuation.conditions import Condition, pair_sums, singular
from statmech_jax.phases.continuation.corrector import axis
from statmech_jax.phases.continuation.potential import ON_LIMIT, Point, Potential
from statmech_jax.phases.continuation.stability import blocks, ratios, signature
from statmech_jax.phases.continuation.stationary import assess, correct
from statmech_jax.phases.continuation.system import System, is_perfect, polish

# Lengths are in the metric of the box.
LONGEST, MOST_STEPS = 0.03, 3000
AT_LIMIT, LAST_STEP, NEAR_LIMIT = 1e-13, 1e-8, 1e-6  # a limit is reached, in reach, or as good as
SINGULAR_LIMIT = 100  # an error that grows so much in the last step shows that f is singular there
AMPLE = 1e-3  # an error, in tolerances, at which a cheaper rule is worth a try
CORNER_STEP, MOST_CORNERS = 5e-7, 8
ADJACENT = 1e-4  # nothing lies between two points as close as this
UNCHANGED = 1e-9  # a relative change that is rounding
SIGNED_SLOPE = 1e-14  # the least slope of the control whose sign means something
OVERSTEP = 1.5  # a step may go this many times the distance to the next predicted zero
TWO_EVENTS, UNRESOLVED = 1e-7, 1e-9  # below these, events are not told apart; no step is shorter
SIMULTANEOUS = 1e-4  # the share of a step within which several sign changes are one event
SAME_RATE, SIMILAR_RATE = 0.99, 0.1  # of a curvature's fall, over that of the fastest
ALL_SOFT = 1e-6  # what is left of curvatures that vanish together
LOOK_AHEAD = 10  # predicted distances, within which a branch point is sought
AHEAD, STRAIGHT = 0.9, 0.99  # cosines
APPROACH = 0.6  # the share of the way to a branch point in one step
TOUCH_SPACING = 2e-6  # of the samples around a curvature that touches zero
NEAR_BOUND = 1e-5  # scales from a singular end, where a curvature is no guide


class Tracer:
    """Follows the curve through `start` in the direction of its tangent.

    Steps shorten where the curve bends, and where a curvature or a multiplier heads for zero, so
    that two sign changes cannot hide in one step.

    Args:
        known: The branch points found so far. New ones are added.
        stops: Values of the control at which a step must end.
    """

    def __init__(
        self,
        potential: Potential,
        start: Point,
        length: float,
        known: list[Node],
        stops: Sequence[float],
    ) -> None:
        self.potential, self.box, self.known = potential, potential.box, known
        self.points, self.length, self.stops = [start], length, np.array(stops)
        self.active, self.signature = start.active, signature(potential, start)
        self.searched, self.corners = np.inf, 0
        self.tried_from: Point | None = None

    def run(self) -> Node:
        """Fill `points`, and return the node after the last of them."""
        for _ in range(MOST_STEPS):
            here = self.points[-1]
            heading = self.box.limits[int(here.tangent[-1] > 0), 0]
            left = abs(heading - here.value) / self.box.width(here.z)[-1]
            if left < AT_LIMIT or not self.box.contains(here.z):
                return Node("limit", here)
            if self.length < SHORTEST and left > NEAR_LIMIT and self._turn_corner(here):
                continue
            if self.length < SHORTEST or self.length < left < LAST_STEP:
                # A model need not be finite on the limit itself, as at zero temperature.
                return Node("limit" if left < NEAR_LIMIT else "lost", here)
            if node := self._look_ahead(here) or self._step(here):
                return node
        return Node("lost", self.points[-1])

    def _turn_corner(self, here: Point) -> bool:
        """Step over a kink of the curve, as a piecewise formula or a piecewise bound makes one."""
        potential, forward = self.potential, np.sign(here.tangent[-1]) * axis(here.z.size, -1)
        z = here.z + CORNER_STEP * forward * self.box.width(here.z)
        point = (
            correct(potential, z, self.active, here.level, forward)
            if self.corners < MOST_CORNERS
            else None
        )
        if point is None or not 0 < self.box.distance(here.z, point.z) < ADJACENT:
            return False
        if signature(potential, point) != self.signature or not is_state(potential, point):
            return False
        self.points.append(assess(potential, point))
        self.length, self.corners = 2 * CORNER_STEP, self.corners + 1
        return True

    def _look_ahead(self, here: Point) -> Node | None:
        """Limit the step by the distance to the next zero, and end on a branch point there."""
        if len(self.points) < 2:
            return None
        potential, before = self.potential, self.points[-2]
        # A multiplier at infinity has a sign, but its size is that of its horizon.
        pressed = (self.active != 0) & ~self.box.at_infinity(here.z)
        shrinking = [
            potential.bound_multiplier(before)[pressed] / potential.bound_multiplier(here)[pressed]
        ]
        spectra = [
            ratios(potential, here, before, block) for block in blocks(potential, self.active)
        ]
        worst = np.concatenate(shrinking + [values for values, _ in spectra]).max(initial=1.0)
        if worst <= 1 + UNCHANGED:
            self.searched = np.inf
            return None
        room = self.box.distance(before.z, here.z) / (worst - 1)
        self.length = min(self.length, max(OVERSTEP * room, UNRESOLVED))
        if not spectra or spectra[0][0].max() < worst or room > LONGEST / 2:
            return None
        values, vectors = spectra[0]
        null = vectors[:, values > 1 + SAME_RATE * (worst - 1)]
        # At a multicritical point curvatures vanish together, but not at the same rate.
        wider = vectors[:, values > 1 + SIMILAR_RATE * (worst - 1)]
        if node := self._branch_point(here, [wider, null][wider.shape == null.shape :], room):
            return self._arrive(here, node)
        width = self.box.width(here.z)
        is_flat = abs(here.tangent[-1]) < UNCHANGED * width[-1] and not self._near_bound(here).any()
        return self._touch(here, null) if room < TOUCH_SPACING / 4 and is_flat else None

    def _step(self, here: Point) -> Node | None:
        """Try one step, and shorten the next if it fails."""
        potential, box = self.potential, self.box
        ahead = (self.stops - here.value) / (here.tangent[-1] or np.nan)
        length = float(ahead.min(where=ahead > ADJACENT, initial=self.length))
        step = predict(box, here.z, here.tangent, length)
        length = step.length
        reaches = (box.on_bound(step.guess) != 0) & (box.on_bound(here.z) == 0)
        if reaches.any() and (node := meet_bound(potential, here, length)):
            return node
        # A cheaper rule gets one try: if it misses a feature of f, no shorter step will help.
        is_due, self.tried_from = len(self.points) % 4 == 0 and self.tried_from is not here, here
        cheaper = is_due and potential.may_coarsen(here) and potential.excess(here) < AMPLE
        point = correct(potential, step.guess, self.active, here.level - cheaper, step.normal)
        self.length = length / 2
        strain = step.strain(point.z, point.tangent, here.error + point.error) if point else np.inf
        if point is None or strain > 1 or not box.contains(point.z):
            return meet_bound(potential, here, length)
        point = assess(potential, point)
        excess = potential.excess
        if step.is_last and excess(point) > max(1.0, SINGULAR_LIMIT * excess(here)):
            return None
        slopes = np.array([here.tangent[-1], point.tangent[-1]]) / box.width(here.z)[-1]
        reverses = bool(slopes.prod() < 0 and np.abs(slopes).min() > SIGNED_SLOPE)
        if signature(potential, point) != self.signature or not is_state(potential, point):
            return self._event(here, point, reverses)
        if reverses and length > TWO_EVENTS:
            return None
        self.points.append(point)
        self.length = min(LONGEST, length * growth(strain))
        tail, node = meet_infinity(potential, point) or ([], None)
        self.points += tail
        return node

    def _event(self, a: Point, b: Point, reverses: bool) -> Node | None:
        """The node between two states that differ, or `None` if the step must be shorter."""
        potential, length = self.potential, self.box.distance(a.z, b.z)
        pressed = np.flatnonzero(self.active)
        multipliers = (
            potential.bound_multiplier(b)[pressed] / potential.bound_multiplier(a)[pressed]
        )
        changed = [
            (block, *ratios(potential, a, b, block))
            for block, old, new in zip(
                blocks(potential, self.active),
                self.signature.excess,
                signature(potential, b).excess,
                strict=True,
            )
            if old != new
        ]
        falls = np.concatenate([multipliers, *(values for _, values, _ in changed)])
        where = 1 / (1 - falls[falls <= 0])
        if potential.problem.is_equations and changed and not where.size:
            return self._hopf(a, b)
        if not where.size or (np.ptp(where) > SIMULTANEOUS and length > TWO_EVENTS):
            return None
        if (multipliers <= 0).any():
            pivots = pressed[multipliers <= 0]
            point = root_between(
                potential,
                a,
                b,
                self.active,
                lambda p: float(potential.bound_multiplier(p)[pivots[0]]),
            )
            return point and bound_node(potential, assess(potential, point), pivots)
        block, values, vectors = changed[0]
        null = vectors[:, values <= 0]
        if not null.size:
            return None
        if block.size == a.free.size and not (reverses and null.shape[1] == 1):
            node = self._branch_point(a, [null], length / 2, insist=True)
            if node or length > UNRESOLVED:
                return node and self._arrive(a, node)
        condition = singular(potential, "fold", a, block, null)
        curvature = lambda p: float(condition.reduce(p.hess)[0, condition.pivots[0]])
        return self._fold(a, b, condition, curvature)

    def _hopf(self, a: Point, b: Point) -> Node | None:
        """The node at which the damped iteration begins to spiral outward."""
        condition = Condition("hopf", tuple(self.active.tolist()))
        return self._fold(
            a, b, condition, lambda p: float(pair_sums(p.hess[np.ix_(a.free, a.free)]))
        )

    def _fold(
        self, a: Point, b: Point, condition: Condition, test: Callable[[Point], float]
    ) -> Node | None:
        """The node on a smooth curve at which `test` changes sign."""
        potential, length = self.potential, self.box.distance(a.z, b.z)
        point = root_between(potential, a, b, self.active, test)
        if point is None or not self.box.contains(point.z, ON_LIMIT):
            return None
        point = polish(
            potential,
            replace(assess(potential, point), critical=condition.kind == "fold"),
            condition,
            length,
        )
        return Node("fold", point, condition, [b, a.heading(-a.tangent)])

    def _branch_point(
        self, here: Point, nulls: list[np.ndarray], room: float, insist: bool = False
    ) -> Node | None:
        """The branch point that lies straight ahead, within a few times `room`."""
        potential, box, width = self.potential, self.box, self.box.width(here.z)

        def is_ahead(z: np.ndarray, most: float = np.inf) -> bool:
            """The control never turns back on an arc, and goes `most` times its tangent's way."""
            distance, slope = box.distance(here.z, z), here.tangent[-1] / width[-1]
            advance = (z[-1] - here.value) / width[-1] * np.sign(slope)
            return (
                distance < LOOK_AHEAD * room
                and cosine(z - here.z, here.tangent, width) > AHEAD
                and -UNRESOLVED < advance < UNRESOLVED + most * (abs(slope) * distance + EPS)
            )

        for node in sorted(self.known, key=lambda node: box.distance(here.z, node.point.z)):
            if is_ahead(node.point.z, most=2):
                return node
        if room > self.searched / 4 and not insist:
            return None
        self.searched = room
        for null in nulls:
            condition = singular(potential, "branch", here, here.free, null)
            system = System(potential, (condition,), np.ones(1))
            root = system.solve(
                box.move(here.z, room * here.tangent), here.level, radius=(LOOK_AHEAD + 2) * room
            )
            if root is None or not is_ahead(root.u) or not box.contains(root.u, ON_LIMIT):
                continue
            root = system.refine(root)
            soft = [
                np.abs(condition.reduce(p.hess)[:, condition.pivots]).max()
                for p in (root.points[0], here)
            ]
            if is_perfect(system, root) and (null.shape[1] == 1 or soft[0] < ALL_SOFT * soft[1]):
                root.points[0].critical = True
                starts = leave_branch_point(potential, condition, root, here.tangent)
                self.known.append(Node("branch", root.points[0], condition, starts))
                return self.known[-1]
        return None

    def _arrive(self, here: Point, node: Node) -> Node | None:
        """`node`, if nothing lies between; else the next step goes part of the way."""
        z, width = node.point.z, self.box.width(node.point.z)
        distance = self.box.distance(here.z, z)
        start = max(node.starts, key=lambda p: cosine(p.z - z, here.z - z, width), default=None)
        if start is None or cosine(start.z - z, here.z - z, width) < AHEAD:
            arrived = distance < ADJACENT
        else:
            alike = (
                np.array_equal(start.active, self.active)
                and signature(self.potential, start) == self.signature
            )
            straight = cosine(start.tangent, -here.tangent, width) > STRAIGHT and distance < LONGEST
            arrived = (alike and straight) or distance < 2 * self.box.distance(start.z, z)
        self.length = min(self.length, APPROACH * distance)
        return node if arrived else None

    def _touch(self, here: Point, null: np.ndarray) -> Node | None:
        """A node where a curvature touches zero within rounding and rises again."""
        potential, spacing = self.potential, TOUCH_SPACING
        normal = here.tangent / self.box.width(here.z) ** 2
        condition = singular(potential, "fold", here, here.free, null[:, :1])

        def state(steps: float) -> Point | None:
            z = self.box.move(here.z, steps * spacing * here.tangent)
            return correct(potential, z, self.active, here.level, normal)

        behind, beyond = state(-2), state(2)
        if behind is None or beyond is None or signature(potential, beyond) != self.signature:
            return None
        curvatures = [
            condition.reduce(p.hess)[0, condition.pivots[0]] for p in (behind, here, beyond)
        ]
        bend, slope, _ = np.polyfit([-2, 0, 2], curvatures, 2)
        if not abs(slope) < 2 * abs(bend) or (lowest := state(-slope / bend / 2)) is None:
            return None
        least = condition.reduce(lowest.hess)[0, condition.pivots[0]]
        if abs(least) > 4 * EPS * abs(bend) / spacing**2:
            return None
        starts = [assess(potential, beyond), assess(potential, behind).heading(-behind.tangent)]
        return Node("touch", replace(assess(potential, lowest), critical=True), condition, starts)

    def _near_bound(self, here: Point) -> np.ndarray:
        distance, _, is_singular = self.box.nearest_end(here.z)
        return (self.active == 0) & is_singular & (distance < NEAR_BOUND * self.box.scale)
