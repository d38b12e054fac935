"""Pseudo-arclength continuation of one arc, up to its first special point."""

from dataclasses import replace

import numpy as np

from statmech_jax.core.precision import EPS
from statmech_jax.phases.conditions import singular
from statmech_jax.phases.graph import Node, root_between
from statmech_jax.phases.landscape import Landscape, Point
from statmech_jax.phases.newton import assess, axis, blocks, correct, ratios, signature
from statmech_jax.phases.ports import cosine, is_state, leave_branch_point
from statmech_jax.phases.system import System, is_perfect, polish
from statmech_jax.phases.walls import meet_wall, wall_node

LONGEST, SHORTEST = 0.03, 1e-12
_MOST_STEPS = 3000


class Tracer:
    """Follows the curve through `start` in the direction of its tangent.

    Steps shorten where the curve bends, and where a curvature or a pressure heads for zero, so
    that two sign changes cannot hide in one step.

    Args:
        known: The branch points found so far. New ones are added.
    """

    def __init__(self, land: Landscape, start: Point, length: float, known: list[Node]) -> None:
        self.land, self.box, self.known = land, land.box, known
        self.points, self.length = [start], length
        self.held, self.signature = start.held, signature(land, start)
        self.searched, self.corners = np.inf, 0

    def run(self) -> Node:
        """Fill `points`, and return the node after the last of them."""
        for _ in range(_MOST_STEPS):
            here = self.points[-1]
            heading = self.box.limits[int(here.tangent[-1] > 0), 0]
            left = abs(heading - here.value) / self.box.width(here.z)[-1]
            if left < 1e-13 or not self.box.contains(here.z):
                return Node("limit", here)
            if self.length < SHORTEST and left > 1e-6 and self._turn_corner(here):
                continue
            if self.length < SHORTEST or self.length < left < 1e-8:
                # A model need not be finite on the limit itself, as at zero temperature.
                return Node("limit" if left < 1e-6 else "lost", here)
            if node := self._look_ahead(here) or self._step(here, heading):
                return node
        return Node("lost", self.points[-1])

    def _turn_corner(self, here: Point) -> bool:
        """Step over a kink of the curve, as a piecewise formula or a piecewise bound makes one."""
        land, forward = self.land, np.sign(here.tangent[-1]) * axis(here.z.size, -1)
        z = here.z + 5e-7 * forward * self.box.width(here.z)
        point = correct(land, z, self.held, here.level, forward) if self.corners < 8 else None
        if point is None or not 0 < self.box.distance(here.z, point.z) < 1e-4:
            return False
        if signature(land, point) != self.signature or not is_state(land, point):
            return False
        self.points.append(assess(land, point))
        self.length, self.corners = 1e-6, self.corners + 1
        return True

    def _look_ahead(self, here: Point) -> Node | None:
        """Limit the step by the distance to the next zero, and end on a branch point there."""
        if len(self.points) < 2:
            return None
        land, before = self.land, self.points[-2]
        pressed = self.held != 0
        shrinking = [land.pressure(before)[pressed] / land.pressure(here)[pressed]]
        spectra = [ratios(land, here, before, block) for block in blocks(land, self.held)]
        worst = np.concatenate(shrinking + [values for values, _ in spectra]).max(initial=1.0)
        if worst <= 1 + 1e-9:
            self.searched = np.inf
            return None
        room = self.box.distance(before.z, here.z) / (worst - 1)
        self.length = min(self.length, max(1.5 * room, 1e-9))
        if not spectra or spectra[0][0].max() < worst or room > LONGEST / 2:
            return None
        values, vectors = spectra[0]
        null = vectors[:, values > 1 + 0.99 * (worst - 1)]
        # At a multicritical point curvatures vanish together, but not at the same rate.
        wider = vectors[:, values > 1 + 0.1 * (worst - 1)]
        if node := self._branch_point(here, [wider, null][wider.shape == null.shape :], room):
            return self._arrive(here, node)
        width = self.box.width(here.z)
        is_flat = abs(here.tangent[-1]) < 1e-9 * width[-1] and not self._near_wall(here).any()
        return self._pinch(here, null) if room < 5e-7 and is_flat else None

    def _step(self, here: Point, heading: float) -> Node | None:
        """Try one step, and shorten the next if it fails."""
        land, box, length = self.land, self.box, self.length
        width = box.width(here.z)
        normal = here.tangent / width**2
        last = abs(heading - here.value) <= 1.001 * length * abs(here.tangent[-1])
        if last:
            length = (heading - here.value) / here.tangent[-1]
            normal = np.sign(here.tangent[-1]) * axis(width.size, -1)
        guess = box.move(here.z, length * here.tangent)
        guess[-1] = heading if last else guess[-1]
        reaches = (box.on_wall(guess) != 0) & (box.on_wall(here.z) == 0)
        if reaches.any() and (node := meet_wall(land, here, length)):
            return node
        cheaper = len(self.points) % 4 == 0 and here.level > 0 and land.excess(here) < 1e-3
        point = correct(land, guess, self.held, here.level - cheaper, normal)
        self.length = length / 2
        if point is None:
            return meet_wall(land, here, length)
        blur = 10 * float(np.linalg.norm((here.error + point.error) / width))
        miss = max(0.0, box.distance(guess, point.z) - blur) / length
        turn = np.sqrt(max(0.0, 2 - 2 * cosine(here.tangent, point.tangent, width)))
        if miss > 0.15 or turn > 0.25 or not box.contains(point.z):
            return meet_wall(land, here, length)
        point = assess(land, point)
        if last and land.excess(point) > max(1.0, 100 * land.excess(here)):
            return None
        slopes = np.array([here.tangent[-1], point.tangent[-1]]) / width[-1]
        reverses = bool(slopes.prod() < 0 and np.abs(slopes).min() > 1e-14)
        if signature(land, point) != self.signature or not is_state(land, point):
            return self._event(here, point, reverses)
        if reverses and length > 1e-7:
            return None
        self.points.append(point)
        self.length = min(LONGEST, length * min(2.5, 0.1 / max(turn, 1.5 * miss, 1e-3)))
        far = np.abs(point.z[:-1]) > 1e5 * box.scale
        return meet_wall(land, point, length) if far.any() and abs(slopes[1]) < 1e-4 else None

    def _event(self, a: Point, b: Point, reverses: bool) -> Node | None:
        """The node between two states that differ, or `None` if the step must be shorter."""
        land, length = self.land, self.box.distance(a.z, b.z)
        pressed = np.flatnonzero(self.held)
        pressures = land.pressure(b)[pressed] / land.pressure(a)[pressed]
        changed = [
            (block, *ratios(land, a, b, block))
            for block, old, new in zip(
                blocks(land, self.held), self.signature, signature(land, b), strict=True
            )
            if old != new
        ]
        falls = np.concatenate([pressures, *(values for _, values, _ in changed)])
        where = 1 / (1 - falls[falls <= 0])
        if not where.size or (np.ptp(where) > 1e-4 and length > 1e-7):
            return None
        if (pressures <= 0).any():
            pivots = pressed[pressures <= 0]
            point = root_between(
                land, a, b, self.held, lambda p: float(land.pressure(p)[pivots[0]])
            )
            return point and wall_node(land, assess(land, point), pivots)
        block, values, vectors = changed[0]
        null = vectors[:, values <= 0]
        if not null.size:
            return None
        if block.size == a.free.size and not (reverses and null.shape[1] == 1):
            node = self._branch_point(a, [null], length / 2, insist=True)
            if node or length > 1e-9:
                return node and self._arrive(a, node)
        condition = singular("fold", self.held, block, null)
        curvature = lambda p: condition.reduce(p.hess)[0, condition.pivots[0]]
        point = root_between(land, a, b, self.held, curvature)
        if point is None or not self.box.contains(point.z, 1e-12):
            return None
        point = polish(land, replace(assess(land, point), critical=True), condition, length)
        return Node("fold", point, condition, [b, a.heading(-a.tangent)])

    def _branch_point(
        self, here: Point, nulls: list[np.ndarray], room: float, insist: bool = False
    ) -> Node | None:
        """The branch point that lies straight ahead, within a few times `room`."""
        land, box, width = self.land, self.box, self.box.width(here.z)

        def is_ahead(z: np.ndarray) -> bool:
            return (
                box.distance(here.z, z) < 10 * room
                and cosine(z - here.z, here.tangent, width) > 0.9
            )

        for node in self.known:
            if is_ahead(node.point.z):
                return node
        if room > self.searched / 4 and not insist:
            return None
        self.searched = room
        for null in nulls:
            condition = singular("branch", self.held, here.free, null)
            system = System(land, (condition,), np.ones(1))
            root = system.solve(box.move(here.z, room * here.tangent), here.level, radius=12 * room)
            if root is None or not is_ahead(root.u) or not box.contains(root.u, 1e-12):
                continue
            root = system.refine(root)
            soft = [
                np.abs(condition.reduce(p.hess)[:, condition.pivots]).max()
                for p in (root.points[0], here)
            ]
            if is_perfect(system, root) and (null.shape[1] == 1 or soft[0] < 1e-6 * soft[1]):
                root.points[0].critical = True
                ports = leave_branch_point(land, condition, root, here.tangent)
                self.known.append(Node("branch", root.points[0], condition, ports))
                return self.known[-1]
        return None

    def _arrive(self, here: Point, node: Node) -> Node | None:
        """`node`, if nothing lies between; else the next step goes part of the way."""
        z, width = node.point.z, self.box.width(node.point.z)
        distance = self.box.distance(here.z, z)
        port = max(node.ports, key=lambda p: cosine(p.z - z, here.z - z, width), default=None)
        if port is None or cosine(port.z - z, here.z - z, width) < 0.9:
            arrived = distance < 1e-4
        else:
            alike = (
                np.array_equal(port.held, self.held)
                and signature(self.land, port) == self.signature
            )
            straight = cosine(port.tangent, -here.tangent, width) > 0.99 and distance < LONGEST
            arrived = (alike and straight) or distance < 2 * self.box.distance(port.z, z)
        self.length = min(self.length, 0.6 * distance)
        return node if arrived else None

    def _pinch(self, here: Point, null: np.ndarray) -> Node | None:
        """A node where a curvature touches zero within rounding and rises again."""
        land, spacing = self.land, 2e-6
        normal = here.tangent / self.box.width(here.z) ** 2
        condition = singular("fold", self.held, here.free, null[:, :1])

        def state(steps: float) -> Point | None:
            z = self.box.move(here.z, steps * spacing * here.tangent)
            return correct(land, z, self.held, here.level, normal)

        behind, beyond = state(-2), state(2)
        if behind is None or beyond is None or signature(land, beyond) != self.signature:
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
        ports = [assess(land, beyond), assess(land, behind).heading(-behind.tangent)]
        return Node("pinch", replace(assess(land, lowest), critical=True), condition, ports)

    def _near_wall(self, here: Point) -> np.ndarray:
        distance, _, is_singular = self.box.reach(here.z)
        return (self.held == 0) & is_singular & (distance < 1e-5 * self.box.scale)
