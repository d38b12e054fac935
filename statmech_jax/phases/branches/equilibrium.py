"""The equilibrium along the control, and the transitions that it and the other states undergo."""

from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from typing import Literal

import numpy as np

from statmech_jax.core.precision import EPS
from statmech_jax.phases.branches.crossings import APART, Crossing, crossings, difference, winner
from statmech_jax.phases.branches.graph import Arc, Node
from statmech_jax.phases.branches.network import Network, are_equivalent
from statmech_jax.phases.branches.tracing import AT_LIMIT
from statmech_jax.phases.continuation.conditions import Condition
from statmech_jax.phases.continuation.landau import landau
from statmech_jax.phases.continuation.potential import CLEARLY, Point, Potential
from statmech_jax.phases.continuation.stability import signature

TOLERANCES = 10  # the accuracy of a transition
NO_JUMP, CLEAR_JUMP = 1e-6, 0.05  # between the states on either side, where an arc ends there too
LANDAU_SAMPLES = 31  # enough for the scatter to show the rounding of the Hessian

Kind = Literal["continuous", "first_order", "spinodal", "level"]


@dataclass(frozen=True, eq=False)
class Event:
    """A transition in the coordinates of a potential, with the condition on each of its states.

    Attributes:
        resolved: False if its coexistence window is narrower than rounding.
        certain: False if the search does not vouch for the equilibrium there.
    """

    kind: Kind
    value: float
    error: float
    points: tuple[Point, ...]
    conditions: tuple[Condition, ...]
    resolved: bool = True
    certain: bool = True


@dataclass(eq=False)
class _Cluster:
    """Nodes and crossings at values of the control that rounding cannot order."""

    lower: float
    upper: float
    nodes: list[Node]
    crossings: list[Crossing]


class Equilibrium:
    """The winning arc between each two special values of the control.

    Attributes:
        intervals: The open intervals between those values.
        winners: The arc of each, or `None` where no state is admissible or f is unbounded.
    """

    def __init__(self, network: Network) -> None:
        self.network, self.potential = network, network.potential
        self.stable = [arc for arc in network.arcs if arc.stable]
        self.clusters = self._clusters()
        self.intervals = [(a.upper, b.lower) for a, b in pairwise(self.clusters)]
        self.winners = [self.arc_at((a + b) / 2) for a, b in self.intervals]

    def arc_at(self, value: float) -> Arc | None:
        """The arc of the equilibrium at a value of the control, from a comparison there."""
        if self.network.is_unbounded(value):
            return None
        arcs = [arc for arc in self.stable if arc.covers(value)]
        if len(arcs) < 2:
            return arcs[0] if arcs else None
        states = [arc.at(value) for arc in arcs]
        return arcs[states.index(winner(self.potential, states))]

    def holds(self, arc: Arc, value: float) -> bool:
        """Whether `arc` is the equilibrium at a value of the control."""
        if not self.potential.problem.is_ranked:
            here = [node for node in arc.nodes if node.point.value == value]
            rivals = (a for a in self.stable if a is not arc and set(here).isdisjoint(a.nodes))
            return arc.stable and not any(other.covers(value) for other in rivals)
        if value in self.potential.box.limits and arc.stable:
            return self.arc_at(value) is arc
        spans = zip(self.clusters, self.clusters[1:], self.winners, strict=False)
        return any(best is arc and a.lower <= value <= b.upper for a, b, best in spans)

    def events(self) -> list[Event]:
        """The transitions, in ascending order."""
        if not self.potential.problem.is_ranked:
            return self._bifurcations()
        sides = [None, *self.winners, None]
        events = []
        for cluster, (below, above) in zip(self.clusters, pairwise(sides), strict=True):
            change, explained = self._change(cluster, below, above)
            events += [change] if change else []
            for node in cluster.nodes:
                if self._is_spinodal(node) and not any(
                    are_equivalent(self.potential, node.point, n.point) for n in explained
                ):
                    events.append(_event("spinodal", node))
                    explained.append(node)
        return sorted(events, key=lambda event: event.value)

    def _bifurcations(self) -> list[Event]:
        """The transitions where nothing ranks the states: each place at which a stable one ends."""
        events: list[Event] = []
        for node in dict.fromkeys(node for arc in self.stable for node in arc.nodes):
            sides = {arc.nodes.index(node) for arc in self.stable if node in arc.nodes}
            if node.kind in ("branch", "bound") and len(sides) == 2:
                event = _event("continuous", node)
            elif self._is_spinodal(node):
                event = _event("spinodal", node)
            else:
                continue
            twins = (e for e in events if e.kind == event.kind)
            if all(abs(e.value - event.value) > CLEARLY * (e.error + event.error) for e in twins):
                events.append(event)
        return sorted(events, key=lambda event: event.value)

    def _clusters(self) -> list[_Cluster]:
        def around(
            value: float, error: float, nodes: list[Node], found: list[Crossing]
        ) -> _Cluster:
            error += 4 * EPS * abs(value)
            return _Cluster(value - error, value + error, nodes, found)

        limits = self.potential.box.limits[:, 0]
        marks = [around(value, AT_LIMIT * np.ptp(limits), [], []) for value in limits]
        onsets = (onset for stretch in self.network.unbounded for onset in stretch.onsets)
        marks += [_Cluster(onset.below, onset.above, [], []) for onset in onsets]
        for node in dict.fromkeys(node for arc in self.stable for node in arc.nodes):
            if node.kind == "limit":
                near = marks[int(node.point.value > limits.mean())]
                near.lower, near.upper = (
                    min(near.lower, node.point.value),
                    max(near.upper, node.point.value),
                )
            else:
                marks.append(around(node.point.value, node.point.error[-1], [node], []))
        for pair in combinations(self.stable, 2) if self.potential.problem.is_ranked else ():
            for crossing in crossings(self.potential, *pair):
                if not _are_mirrored(self.potential, *crossing.states):
                    marks.append(around(crossing.value, crossing.error, [], [crossing]))
        merged: list[_Cluster] = []
        for mark in sorted(marks, key=lambda mark: mark.lower):
            if merged and mark.lower <= merged[-1].upper:
                merged[-1].upper = max(merged[-1].upper, mark.upper)
                merged[-1].nodes += mark.nodes
                merged[-1].crossings += mark.crossings
            else:
                merged.append(mark)
        return merged

    def _change(
        self, cluster: _Cluster, below: Arc | None, above: Arc | None
    ) -> tuple[Event | None, list[Node]]:
        """What happens to the equilibrium in a cluster, and the nodes that belong to that."""
        potential = self.potential
        if below is above:
            return None, []
        ends = [arc.nodes[i] for arc, i in ((below, 1), (above, 0)) if arc]
        ends = [node for node in ends if node in cluster.nodes]
        if below is None or above is None:
            return self._at_limit(cluster, below, above, ends)
        if (
            len(ends) == 2
            and ends[0].kind == ends[1].kind != "fold"
            and (ends[0] is ends[1] or are_equivalent(potential, ends[0].point, ends[1].point))
        ):
            return self._continuous(ends[0]), ends
        value, error = (cluster.lower + cluster.upper) / 2, (cluster.upper - cluster.lower) / 2
        for crossing in cluster.crossings:
            if set(crossing.arcs) == {below, above} and not ends:
                value, error = crossing.value, crossing.error
        a, b = below.at(value), above.at(value)
        if not ends and _are_mirrored(potential, a, b):
            return None, []
        change, noise = difference(potential, a, b)
        if abs(change) > 2 * (noise + error * abs(a.slope - b.slope)):
            return None, []
        if any(node.kind == "lost" for node in ends) and potential.box.distance(a.z, b.z) < NO_JUMP:
            return None, []
        resolved = not ends or potential.box.distance(a.z, b.z) > CLEAR_JUMP
        conditions = tuple(Condition("state", tuple(arc.active.tolist())) for arc in (below, above))
        return Event("first_order", value, error, (a, b), conditions, resolved), ends

    def _at_limit(
        self, cluster: _Cluster, below: Arc | None, above: Arc | None, ends: list[Node]
    ) -> tuple[Event | None, list[Node]]:
        """A transition that lies on a limit of the control, where only one side is known."""
        if cluster not in (self.clusters[0], self.clusters[-1]):
            return None, []
        if ends and ends[0].kind != "fold":
            beyond = [p for p in ends[0].starts if not self.potential.box.contains(p.z)]
            goes_on = any(signature(self.potential, start).stable for start in beyond)
            return self._continuous(ends[0]) if goes_on else None, ends
        for crossing in cluster.crossings:
            if (inside := below or above) in crossing.arcs:
                step = 1 if (crossing.arcs[0] is inside) == (below is not None) else -1
                points = crossing.states[::step]
                conditions = tuple(map(Condition.state, points))
                return Event("first_order", crossing.value, crossing.error, points, conditions), []
        return None, []

    def _continuous(self, node: Node) -> Event | None:
        if node.kind in ("exit", "fade", "lost") or node.condition is None:
            return None
        event = _event("continuous", node)
        if node.kind == "branch" and self._has_two_sides(node.point, node.condition):
            # A cubic term makes the transition first order, however narrow its window.
            terms, errors = landau(self.potential, node.point, node.condition, LANDAU_SAMPLES)
            drift = 2 * abs(terms[2]) * node.point.error[node.condition.pivots[0]]
            if abs(terms[1]) > CLEARLY * (errors[1] + drift):
                return replace(event, kind="first_order", points=(node.point,) * 2, resolved=False)
        return event

    def _has_two_sides(self, point: Point, condition: Condition) -> bool:
        """Whether a free energy continues both ways along a soft mode."""
        potential = self.potential
        is_on_end = potential.box.touches(point.z)[condition.pivots[0]]
        return not (
            is_on_end or potential.is_of_lower_rank(point) or potential.problem.is_equations
        )

    def _is_spinodal(self, node: Node) -> bool:
        if node.kind != "bound":
            return node.kind in ("fold", "branch", "exit")
        arcs = self.network.arcs_at(node)
        return len(node.starts) == 2 and sum(arc.stable for arc in arcs) == 1


def _are_mirrored(potential: Potential, a: Point, b: Point) -> bool:
    """Whether two states are copies under a symmetry, and not merely close to each other."""
    return potential.box.distance(a.z, b.z) > APART and are_equivalent(potential, a, b)


def _event(kind: Kind, node: Node) -> Event:
    assert node.condition is not None
    point = node.point
    return Event(
        kind,
        point.value,
        float(point.error[-1] + EPS * abs(point.value)),
        (point,),
        (node.condition,),
    )


def is_inexact(potential: Potential, event: Event) -> bool | np.bool_:
    """Whether the value of a transition misses its accuracy, which is ten times the tolerance."""
    return (
        event.error > TOLERANCES * potential.tolerance * potential.box.size(event.points[0].z)[-1]
    )
