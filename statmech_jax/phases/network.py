"""Every arc that can be reached from the seeds, with copies under a symmetry left out."""

from collections import deque
from dataclasses import replace

import numpy as np

from statmech_jax.phases.graph import Arc, Node
from statmech_jax.phases.landscape import Landscape, Point
from statmech_jax.phases.newton import assess, signature
from statmech_jax.phases.ports import cosine
from statmech_jax.phases.search import Seed, position, settle, unstable_states
from statmech_jax.phases.tracing import Tracer

_MOST_ARCS = 200


def are_twins(land: Landscape, a: Point, b: Point) -> bool:
    """Whether two states have the same f and the same slope of f, as mirror images do."""
    width = land.box.width(a.z)
    blur = sum(np.abs(p.grad) @ p.error + 2 * p.f_noise for p in (a, b))
    # Two samples can miss the noise of terms that cancel, and no accident is this close.
    blur += abs(a.grad[-1] * (a.value - b.value)) * 2 + 1e-11 * (
        abs(a.f) + abs(a.grad[-1] * a.value)
    )
    slope_blur = sum(4 * p.noise[-1] + 4 * np.abs(p.hess[-1]) @ p.error for p in (a, b))
    slope_blur += 1e-10 * (np.abs(a.hess[-1]) * width)[np.append(a.free, -1)].sum()
    slope_blur += 1e-11 * abs(a.grad[-1])
    return bool(abs(a.f - b.f) <= blur and abs(a.grad[-1] - b.grad[-1]) <= slope_blur)


def outward(arc: Arc, node: Node) -> np.ndarray:
    """The chord from a node to the next point on one of its arcs."""
    return arc.points[1 if node is arc.nodes[0] else -2].z - node.point.z


class Network:
    """The arcs of a landscape with one control.

    Attributes:
        missed: Values of the control at which a state exists but no arc could be started.
    """

    def __init__(self, land: Landscape) -> None:
        self.land = land
        self.arcs: list[Arc] = []
        self.nodes: list[Node] = []
        self.missed: list[float] = []
        self._branch_points: list[Node] = []
        self._open: deque[Node] = deque()

    def arcs_at(self, node: Node) -> list[Arc]:
        """The arcs that end at `node`."""
        return [arc for arc in self.arcs if node in arc.nodes]

    def grow(self, seeds: list[Seed]) -> bool:
        """Add what `seeds` lead to, and say whether any of it was new."""
        count = len(self.arcs)
        # Of mirror images the first one stays: the equilibrium, or else the larger.
        order = sorted(seeds, key=lambda s: (s.level, tuple(-s.located[0])))
        # On a limit a model may be singular, so those states come last.
        rank = lambda s: 2 if s.controls[0] in self.land.box.limits else int(not s.best)
        for turn in range(3):
            for seed in order:
                if rank(seed) == turn and not self._is_near_an_arc(position(self.land, seed)):
                    self._start(seed)
            self._expand()
        return len(self.arcs) > count

    def add_unstable(self, seeds: list[Seed]) -> None:
        """Add branches that are nowhere stable, as far as they show at the controls of `seeds`."""
        for point in unstable_states(self.land, seeds):
            if (
                not self._is_near_an_arc(point.z)
                and self.land.excess(point := assess(self.land, point)) <= 1
            ):
                self._trace_through(point)
                self._expand()

    def _start(self, seed: Seed) -> None:
        value, width = seed.controls[0], self.land.box.width(position(self.land, seed))[-1]
        special = (node for node in self.nodes if node.kind not in ("limit", "lost"))
        if any(abs(node.point.value - value) < 1e-12 * width for node in special):
            return
        on_limit = value in self.land.box.limits
        if on_limit and any(_reaches(arc, seed, width) for arc in self.arcs):
            return
        if point := settle(self.land, seed):
            self._trace_through(point)
        elif not on_limit and (
            seed.best or not self.land.box.on_wall(position(self.land, seed)).any()
        ):
            self.missed.append(float(value))

    def _is_near_an_arc(self, z: np.ndarray) -> bool:
        arcs = (arc for arc in self.arcs if arc.covers(z[-1]))
        return any(self.land.box.distance(arc.guess(z[-1]), z) < 1e-5 for arc in arcs)

    def _is_known(self, point: Point) -> bool:
        kind = any(signature(self.land, point))
        arcs = (arc for arc in self.arcs if arc.covers(point.value) and arc.stable != kind)
        return any(are_twins(self.land, point, arc.at(point.value)) for arc in arcs)

    def _trace_through(self, point: Point) -> None:
        if not self._is_known(point):
            back, first = self._trace(point.heading(-point.tangent), 1e-4)
            ahead, last = self._trace(point, 1e-4)
            self._add(_reversed(back)[:-1] + ahead, (first, last), point)

    def _expand(self) -> None:
        """Leave every node by each way that no arc has taken."""
        box = self.land.box
        while self._open:
            node = self._open.popleft()
            z, width = node.point.z, box.width(node.point.z)
            leading = lambda p, z=z, width=width: tuple(
                -np.round((p.z - z) / width / (box.distance(z, p.z) or 1), 2)
            )
            for port in sorted(node.ports, key=leading):
                if box.contains(port.z) and not self._is_taken(node, port):
                    points, end = self._trace(port, min(box.distance(z, port.z), 1e-2))
                    self._add([_joined(self.land, node.point, port), *points], (node, end), port)

    def _is_taken(self, node: Node, port: Point) -> bool:
        land, z = self.land, node.point.z
        return any(
            np.array_equal(arc.held, port.held)
            and arc.signature == signature(land, port)
            and cosine(outward(arc, node), port.z - z, land.box.width(z)) > 0.97
            for arc in self.arcs_at(node)
        )

    def _trace(self, start: Point, length: float) -> tuple[list[Point], Node]:
        tracer = Tracer(self.land, start, length, self._branch_points)
        end = tracer.run()
        if end.point is not tracer.points[-1]:
            tracer.points.append(_joined(self.land, end.point, tracer.points[-1]))
        return tracer.points, end

    def _add(self, points: list[Point], nodes: tuple[Node, Node], inner: Point) -> None:
        if len(points) < 2 or len(self.arcs) >= _MOST_ARCS:
            self.missed.append(inner.value)
            return
        if points[0].value > points[-1].value:
            points, nodes = _reversed(points), (nodes[1], nodes[0])
        arc = Arc(self.land, points, nodes, signature(self.land, inner), inner.held)
        if not any(self._is_copy(arc, other) for other in self.arcs):
            arc.nodes = (self._register(nodes[0]), self._register(nodes[1]))
            for i, node in zip((0, -1), arc.nodes, strict=True):
                points[i] = node.point.heading(points[i].tangent)
            self.arcs.append(replace(arc, points=points))

    def _is_copy(self, arc: Arc, other: Arc) -> bool:
        span = arc.values[-1] - arc.values[0]
        slack = 1e-3 * span + sum(2 * n.point.error[-1] for n in (*arc.nodes, *other.nodes))
        if (
            arc.stable != other.stable
            or np.abs(arc.values[[0, -1]] - other.values[[0, -1]]).max() > slack
        ):
            return False
        inside = arc.values[0] + span * np.array([0.37, 0.81])
        return all(are_twins(self.land, arc.at(value), other.at(value)) for value in inside)

    def _register(self, node: Node) -> Node:
        """The node already known in this place, or else `node`, which is then open."""
        for known in self.nodes:
            close = self.land.box.distance(known.point.z, node.point.z) < (
                1e-5 if node.kind == "pinch" else 1e-8
            )
            if known is node or (node.kind == known.kind and node.ports and close):
                return known
        self.nodes.append(node)
        self._open.append(node)
        return node


def _reaches(arc: Arc, seed: Seed, width: float) -> bool:
    """Whether a stable arc stops just short of the limit on which `seed` lies, with its f."""
    end = arc.points[0 if seed.controls[0] < arc.land.box.limits.mean() else -1]
    short = abs(end.value - seed.controls[0])
    is_alike = abs(end.f - seed.f) <= 10 * short * abs(end.grad[-1]) + 1e-9 * abs(end.f)
    return arc.stable and 0 < short < 1e-6 * width and is_alike


def _reversed(points: list[Point]) -> list[Point]:
    return [point.heading(-point.tangent) for point in reversed(points)]


def _joined(land: Landscape, node: Point, neighbour: Point) -> Point:
    """A node with the tangent of the parabola that comes from a neighbour on an arc."""
    width = land.box.width(node.z)
    chord = (node.z - neighbour.z) / (land.box.distance(node.z, neighbour.z) or 1.0)
    alignment = cosine(chord, neighbour.tangent, width)
    tangent = 2 * np.sign(alignment) * chord - neighbour.tangent
    return replace(node, tangent=tangent if abs(alignment) > 0.9 else neighbour.tangent)
