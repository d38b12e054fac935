"""Every arc that can be reached from the seeds, with copies under a symmetry left out."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from statmech_jax.phases.branches.graph import Arc, Node
from statmech_jax.phases.branches.seeds import Seed, position, settle, unstable_states
from statmech_jax.phases.branches.tracing import AHEAD, NEAR_LIMIT, Tracer
from statmech_jax.phases.branches.unbounded import Unbounded
from statmech_jax.phases.continuation.arclength import cosine
from statmech_jax.phases.continuation.potential import CLEARLY, ON_LIMIT, Point, Potential
from statmech_jax.phases.continuation.stability import signature
from statmech_jax.phases.continuation.stationary import assess
from statmech_jax.solver.states import SAME_F

MOST_ARCS = 200
FIRST_STEP, LONGEST_FIRST_STEP = 1e-4, 1e-2  # from a seed, and from a node
ACCIDENT = 1e-11  # unrelated states do not agree so closely in both f and its slope
ON_ARC, SAME_POINT = 1e-5, 1e-8  # distances to an interpolated point, and to a solved one
SAME_WAY = 0.97  # the cosine between two ways out of a node
SAME_SPAN, CHECKS = (
    1e-3,
    (0.37, 0.81),
)  # how alike the ends of copies are, and where to compare them


def are_equivalent(potential: Potential, a: Point, b: Point) -> bool:
    """Whether two states have the same f and the same slope of f, as mirror images do.

    Where f ranks nothing it tells nothing either, and only one and the same state will do.
    """
    width = potential.box.width(a.z)
    if not potential.problem.is_ranked:
        return bool((abs(a.z - b.z) <= SAME_POINT * width + CLEARLY * (a.error + b.error)).all())
    slope, other = a.f_grad[-1], b.f_grad[-1]
    uncertainty = sum(np.abs(p.f_grad) @ p.error + 2 * p.f_noise for p in (a, b))
    # Two samples can miss the noise of terms that cancel, and no accident is this close.
    uncertainty += abs(slope * (a.value - b.value)) * 2 + ACCIDENT * (
        abs(a.f) + abs(slope * a.value)
    )
    slope_uncertainty = sum(4 * p.noise[-1] + 4 * np.abs(p.hess[-1]) @ p.error for p in (a, b))
    slope_uncertainty += (
        CLEARLY * ACCIDENT * (np.abs(a.hess[-1]) * width)[np.append(a.free, -1)].sum()
    )
    slope_uncertainty += ACCIDENT * abs(slope)
    if potential.problem.is_equations:  # whose Jacobian says nothing of f
        slope_uncertainty += SAME_POINT * abs(slope) + uncertainty / width[-1]
    return bool(abs(a.f - b.f) <= uncertainty and abs(slope - other) <= slope_uncertainty)


def outward(arc: Arc, node: Node) -> np.ndarray:
    """The chord from a node to the next point on one of its arcs."""
    return arc.points[1 if node is arc.nodes[0] else -2].z - node.point.z


class Network:
    """The arcs of a potential with one control.

    Attributes:
        unbounded: The stretches on which none of them is the equilibrium.
        stops: Values of the control that no step may pass.
        seeds: All that it has grown from.
        missed: Values of the control at which a state exists but no arc could be started.
    """

    def __init__(
        self, potential: Potential, unbounded: Sequence[Unbounded] = (), stops: Sequence[float] = ()
    ) -> None:
        self.potential, self.unbounded, self.stops = potential, unbounded, stops
        self.arcs: list[Arc] = []
        self.nodes: list[Node] = []
        self.seeds: list[Seed] = []
        self.missed: list[float] = []
        self._branch_points: list[Node] = []
        self._open: deque[Node] = deque()

    def is_unbounded(self, value: float) -> bool:
        """Whether f has no bound at this value of the control."""
        return any(stretch.covers(value) for stretch in self.unbounded)

    def arcs_at(self, node: Node) -> list[Arc]:
        """The arcs that end at `node`."""
        return [arc for arc in self.arcs if node in arc.nodes]

    def grow(self, seeds: list[Seed]) -> bool:
        """Add what `seeds` lead to, and say whether any of it was new."""
        count = len(self.arcs)
        self.seeds += seeds
        # Of mirror images the first one stays: the equilibrium, or else the larger.
        order = sorted(seeds, key=lambda s: (s.level, tuple(-s.located[0])))
        # On a limit a model may be singular, so those states come last.
        rank = lambda s: 2 if s.controls[0] in self.potential.box.limits else int(not s.best)
        for turn in range(3):
            for seed in order:
                if rank(seed) == turn and not self._is_near_an_arc(position(self.potential, seed)):
                    self._start(seed)
            self._expand()
        return len(self.arcs) > count

    def add_unstable(self, seeds: list[Seed]) -> None:
        """Add branches that are nowhere stable, as far as they show at the controls of `seeds`."""
        for point in unstable_states(self.potential, seeds):
            if (
                not self._is_near_an_arc(point.z)
                and self.potential.excess(point := assess(self.potential, point)) <= 1
            ):
                self._trace_through(point)
                self._expand()

    def _start(self, seed: Seed) -> None:
        value, width = (
            seed.controls[0],
            self.potential.box.width(position(self.potential, seed))[-1],
        )
        special = (node for node in self.nodes if node.kind not in ("limit", "lost"))
        if any(abs(node.point.value - value) < ON_LIMIT * width for node in special):
            return
        on_limit = value in self.potential.box.limits
        if on_limit and any(_reaches(arc, seed, width) for arc in self.arcs):
            return
        if point := settle(self.potential, seed):
            self._trace_through(point)
        elif not on_limit and (
            seed.best or not self.potential.box.on_bound(position(self.potential, seed)).any()
        ):
            self.missed.append(float(value))

    def _is_near_an_arc(self, z: np.ndarray) -> bool:
        arcs = (arc for arc in self.arcs if arc.covers(z[-1]))
        return any(self.potential.box.distance(arc.guess(z[-1]), z) < ON_ARC for arc in arcs)

    def _is_known(self, point: Point) -> bool:
        stable = signature(self.potential, point).stable
        arcs = (arc for arc in self.arcs if arc.covers(point.value) and arc.stable == stable)
        return any(are_equivalent(self.potential, point, arc.at(point.value)) for arc in arcs)

    def _trace_through(self, point: Point) -> None:
        if not self._is_known(point):
            back, first = self._trace(point.heading(-point.tangent), FIRST_STEP)
            ahead, last = self._trace(point, FIRST_STEP)
            self._add(_reversed(back)[:-1] + ahead, (first, last), point)

    def _expand(self) -> None:
        """Leave every node by each way that no arc has taken."""
        box = self.potential.box
        while self._open:
            node = self._open.popleft()
            z, width = node.point.z, box.width(node.point.z)
            leading = lambda p, z=z, width=width: tuple(
                -np.round((p.z - z) / width / (box.distance(z, p.z) or 1), 2)
            )
            for start in sorted(node.starts, key=leading):
                if box.contains(start.z) and not self._is_taken(node, start):
                    points, end = self._trace(
                        start, min(box.distance(z, start.z), LONGEST_FIRST_STEP)
                    )
                    self._add(
                        [_joined(self.potential, node.point, start), *points], (node, end), start
                    )

    def _is_taken(self, node: Node, start: Point) -> bool:
        potential, z = self.potential, node.point.z
        return any(
            np.array_equal(arc.active, start.active)
            and arc.signature == signature(potential, start)
            and cosine(outward(arc, node), start.z - z, potential.box.width(z)) > SAME_WAY
            for arc in self.arcs_at(node)
        )

    def _trace(self, start: Point, length: float) -> tuple[list[Point], Node]:
        tracer = Tracer(self.potential, start, length, self._branch_points, self.stops)
        end = tracer.run()
        if end.point is not tracer.points[-1]:
            tracer.points.append(_joined(self.potential, end.point, tracer.points[-1]))
        return tracer.points, end

    def _add(self, points: list[Point], nodes: tuple[Node, Node], inner: Point) -> None:
        if len(points) < 2 or len(self.arcs) >= MOST_ARCS:
            self.missed.append(inner.value)
            return
        if points[0].value > points[-1].value:
            points, nodes = _reversed(points), (nodes[1], nodes[0])
        arc = Arc(self.potential, points, nodes, signature(self.potential, inner), inner.active)
        if not any(self._is_copy(arc, other) for other in self.arcs):
            arc.nodes = (self._register(nodes[0]), self._register(nodes[1]))
            for i, node in zip((0, -1), arc.nodes, strict=True):
                points[i] = node.point.heading(points[i].tangent)
            self.arcs.append(replace(arc, points=points))

    def _is_copy(self, arc: Arc, other: Arc) -> bool:
        span = arc.values[-1] - arc.values[0]
        slack = SAME_SPAN * span + sum(2 * n.point.error[-1] for n in (*arc.nodes, *other.nodes))
        if (
            arc.stable != other.stable
            or np.abs(arc.values[[0, -1]] - other.values[[0, -1]]).max() > slack
        ):
            return False
        inside = arc.values[0] + span * np.array(CHECKS)
        return all(
            are_equivalent(self.potential, arc.at(value), other.at(value)) for value in inside
        )

    def _register(self, node: Node) -> Node:
        """The node already known in this place, or else `node`, which is then open."""
        for known in self.nodes:
            close = self.potential.box.distance(known.point.z, node.point.z) < (
                ON_ARC if node.kind == "touch" else SAME_POINT
            )
            if known is node or (node.kind == known.kind and node.starts and close):
                return known
        self.nodes.append(node)
        self._open.append(node)
        return node


def _reaches(arc: Arc, seed: Seed, width: float) -> bool:
    """Whether a stable arc stops just short of the limit on which `seed` lies, with its f."""
    end = arc.points[0 if seed.controls[0] < arc.potential.box.limits.mean() else -1]
    short = abs(end.value - seed.controls[0])
    is_alike = abs(end.f - seed.f) <= CLEARLY * short * abs(end.slope) + SAME_F * abs(end.f)
    return arc.stable and 0 < short < NEAR_LIMIT * width and is_alike


def _reversed(points: list[Point]) -> list[Point]:
    return [point.heading(-point.tangent) for point in reversed(points)]


def _joined(potential: Potential, node: Point, neighbour: Point) -> Point:
    """A node with the tangent of the parabola that comes from a neighbour on an arc."""
    width = potential.box.width(node.z)
    chord = (node.z - neighbour.z) / (potential.box.distance(node.z, neighbour.z) or 1.0)
    alignment = cosine(chord, neighbour.tangent, width)
    tangent = 2 * np.sign(alignment) * chord - neighbour.tangent
    return replace(node, tangent=tangent if abs(alignment) > AHEAD else neighbour.tangent)
