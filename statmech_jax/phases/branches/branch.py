"""Arcs joined into the curves that the user sees."""

from dataclasses import dataclass, field
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.devices import to_host
from statmech_jax.core.solution import Solution
from statmech_jax.phases.branches.crossings import LEAST_SLOPE
from statmech_jax.phases.branches.equilibrium import Equilibrium, Event
from statmech_jax.phases.branches.graph import Arc, Node
from statmech_jax.phases.branches.network import Network, outward
from statmech_jax.phases.branches.unbounded import Unbounded, solution_at
from statmech_jax.phases.continuation.arclength import cosine
from statmech_jax.phases.continuation.potential import Point, Potential
from statmech_jax.solver.states import SURELY

STRAIGHT_ON = 0.95  # the cosine at which one arc continues another through a branch point
CROWDED, NEAR_NODE = 1e-5, 1e-3  # distances at which a point adds nothing to a picture
NEAR_CRITICAL = 0.02  # a distance within which a critical point explains a large error
BESIDE_CROSSING = 1e-9  # the least relative distance of the points on either side


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Branch(Solution):
    """The stationary points along one curve, in order, through its folds.

    Attributes:
        stable: Where a state has the declared curvature. A point at which that changes counts.
        equilibrium: Where it is the state that `sm.solve` returns.
        complete: False if the curve goes on beyond one of its ends, but could not be followed,
            or if it is the equilibrium where that is `AMBIGUOUS`.
    """

    stable: Array
    equilibrium: Array
    complete: bool = field(metadata={"static": True})


def loose_ends(network: Network, arcs: list[Arc]) -> list[Node]:
    """The nodes of `arcs` at which a curve could not be followed, or a stable state just stops."""

    def is_loose(arc: Arc, node: Node) -> bool:
        if node.kind in ("bound", "fade"):
            return arc.stable and len(node.starts) < 2
        return node.kind == "lost"

    return [node for arc in arcs for node in arc.nodes if is_loose(arc, node)]


def join(equilibrium: Equilibrium, events: list[Event]) -> list[Branch]:
    """The branches, beginning with that of the equilibrium at the lower limit."""
    network, branches = equilibrium.network, []
    winners = [arc for arc in equilibrium.winners if arc]
    left = list(dict.fromkeys([*winners, *network.arcs]))
    while left:
        chain = [(left.pop(0), True)]
        for _ in range(2):
            while following := _next(network, *chain[-1], left):
                left.remove(following[0])
                chain.append(following)
            chain = [(arc, not rising) for arc, rising in reversed(chain)]
        points: list[Point] = []
        masks: list[np.ndarray] = []
        for arc, rising in chain:
            for i, point in enumerate(_samples(arc, events)[:: 1 if rising else -1]):
                mask = np.array([arc.stable, equilibrium.holds(arc, point.value)])
                if i == 0 and points:
                    masks[-1] |= mask
                else:
                    points.append(point)
                    masks.append(mask)
        stable, best = to_host(list(np.array(masks).T))
        complete = not loose_ends(network, [arc for arc, _ in chain])
        fields = network.potential.fields(points, best=np.asarray(best))
        branches.append(Branch(**fields, stable=stable, equilibrium=best, complete=complete))
    return branches


def unbounded_branch(potential: Potential, stretch: Unbounded) -> Branch:
    """The limits that the variables have where f has no bound."""
    limits, always = solution_at(potential, stretch.values), jnp.ones(len(stretch.values), bool)
    return Branch(**vars(limits), stable=always, equilibrium=always, complete=True)


def _next(network: Network, arc: Arc, rising: bool, left: list[Arc]) -> tuple[Arc, bool] | None:
    """The unused arc that continues `arc`: at a branch point, the one straight ahead."""
    node = arc.nodes[rising]
    width = network.potential.box.width(node.point.z)
    for other in left:
        if node in other.nodes and (
            node.kind != "branch"
            or cosine(outward(arc, node), outward(other, node), width) < -STRAIGHT_ON
        ):
            return other, other.nodes[0] is node
    return None


def _samples(arc: Arc, events: list[Event]) -> list[Point]:
    """The points to show: none that crowd at a node, and one on each side of a crossing."""
    box, (first, *inner, last) = arc.potential.box, arc.points
    room = lambda p: min(box.distance(p.z, end.z) for end in (first, last))
    steps = np.array([box.distance(a.z, b.z) for a, b in pairwise(arc.points)])
    inner = [
        p
        for p, step in zip(inner, np.maximum(steps[:-1], steps[1:]), strict=True)
        if step > CROWDED
    ] or inner
    critical = [end for end in (first, last) if end.critical]
    perturbed = lambda p: (
        arc.potential.excess(p) > 1
        and any(box.distance(p.z, c.z) < NEAR_CRITICAL for c in critical)
    )
    kept = [p for p in inner if room(p) > NEAR_NODE and not perturbed(p)] or sorted(
        inner, key=room
    )[-1:]
    for event in events:
        if event.kind == "first_order" and event.resolved and arc.stable:
            # Far enough from the crossing that rounding does not decide the winner.
            a, b = event.points
            uncertainty = (a.f_noise + b.f_noise) / max(abs(a.slope - b.slope), LEAST_SLOPE)
            offset = max(SURELY * uncertainty, BESIDE_CROSSING * box.size(a.z)[-1])
            offset = min(offset, np.abs(arc.values[[0, -1]] - event.value).min() / 2)
            if offset > 0 and arc.covers(event.value):
                kept += [arc.at(event.value + side * offset) for side in (-1, 1)]
    return [first, *sorted(kept, key=lambda p: p.value), last]
