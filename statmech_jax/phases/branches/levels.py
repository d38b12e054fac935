"""Where a result takes a given value along the arcs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import scipy  # its submodules load on first use

from statmech_jax.core.controls import as_float
from statmech_jax.core.names import spelt, suggest
from statmech_jax.core.precision import EPS
from statmech_jax.phases.branches.equilibrium import Equilibrium, Event
from statmech_jax.phases.branches.graph import Arc, root_between
from statmech_jax.phases.branches.network import SAME_POINT
from statmech_jax.phases.continuation.conditions import Condition
from statmech_jax.phases.continuation.potential import Point, Potential
from statmech_jax.phases.continuation.stationary import assess

EXTREMUM = 1e-7  # the share of two segments to which a turn of the result is placed
ROUNDING = 64 * EPS  # of a result, over its largest value on the arc
ALL_ZERO, STRIDE = 1e-14, 5  # an offset that may be zero all along, and which samples to check then
AT_END = 1e-3  # an offset at the end of an arc, over that at the next sample, that is a zero
CONTINUOUS = 1e-6  # likewise, at a change of sign


def levels(equilibrium: Equilibrium, name: str, value: float, among: str) -> list[Event]:
    """The events of `Diagram.where`."""
    potential = equilibrium.potential
    index, target = _index(potential, name), as_float("value", value)
    if target.ndim or not np.isfinite(target):
        raise ValueError(f"value = {value!r} must be one finite number.")
    if among not in ("equilibrium", "stable", "all"):
        raise ValueError(f"among = {among!r} must be 'equilibrium', 'stable' or 'all'.")

    def offset(point: Point, probe: int = 0) -> float:
        return float(potential.observe(point.z, point.level, probe)[index] - target)

    events: list[Event] = []
    for arc in equilibrium.network.arcs if among == "all" else equilibrium.stable:
        for point, error in _zeros(arc, offset):
            is_new = all(
                potential.box.distance(point.z, e.points[0].z) > SAME_POINT for e in events
            )
            if is_new and (among != "equilibrium" or equilibrium.holds(arc, point.value)):
                condition = Condition("level", tuple(arc.active.tolist()), result=index)
                events.append(Event("level", point.value, error, (point,), (condition,)))
    return sorted(events, key=lambda event: event.value)


def _index(potential: Potential, name: str) -> int:
    shown = potential.coordinates.shown
    known = [*potential.problem.results, "free_energy"]
    if (name := spelt(name, known)) not in known:
        raise KeyError(f"The diagram has no result {name!r}. {suggest(name, known)}")
    if shown.dims[name]:
        raise ValueError(
            f"{name} has shape {shown.dims[name]}: return one entry as a scalar observable."
        )
    return shown.slices[name].start


def _zeros(arc: Arc, offset: Callable[..., float]) -> Iterator[tuple[Point, float]]:
    """The isolated zeros of `offset` on an arc, with their errors in the control."""
    potential = arc.potential
    samples = [(point, offset(point)) for point in arc.points]
    # Two zeros may hide next to a sample at which the offset turns back.
    for (a, low), (_, middle), (b, high) in zip(samples, samples[1:], samples[2:], strict=False):
        pair = np.abs([low, high])
        if low * middle > 0 < high * middle and abs(middle) < min(
            pair.min(), 3 * (pair.max() - abs(middle))
        ):
            scaled = lambda value, unit=middle: offset(arc.at(value)) / unit
            accuracy = {"xatol": EXTREMUM * abs(b.value - a.value)}
            best = scipy.optimize.minimize_scalar(
                scaled, bounds=sorted((a.value, b.value)), method="bounded", options=accuracy
            )
            point = arc.at(float(best.x))  # type: ignore
            samples = sorted([*samples, (point, offset(point))], key=lambda s: s[0].value)
    size = max((abs(value) for _, value in samples if np.isfinite(value)), default=0.0)
    flat = ROUNDING * size
    if size < ALL_ZERO and all(
        abs(value) <= 4 * _uncertainty(potential, point, offset)
        for point, value in samples[1::STRIDE]
    ):
        return
    for (point, value), (_, inner) in ((samples[0], samples[1]), (samples[-1], samples[-2])):
        if abs(value) <= flat + _uncertainty(potential, point, offset) < AT_END * abs(inner):
            yield point, float(point.error[-1] + EPS * abs(point.value))
    signed = [sample for sample in samples if sample[1] != 0 and np.isfinite(sample[1])]
    for (a, low), (b, high) in pairwise(signed):
        if low * high < 0 and (point := _refined(arc, a, b, offset)):
            uncertainty = _uncertainty(potential, point, offset)
            # A pole or a step changes sign too.
            if abs(offset(point)) <= CONTINUOUS * min(abs(low), abs(high)) + 4 * uncertainty + flat:
                slope = abs(b.value - a.value) / abs(high - low)
                yield point, float((abs(offset(point)) + uncertainty) * slope + point.error[-1])


def _refined(arc: Arc, a: Point, b: Point, offset: Callable[..., float]) -> Point | None:
    """The zero between two samples, on a rule that is fine enough for the result as well."""
    potential, found = arc.potential, None
    for level in range(max(a.level, b.level), potential.problem.averages.max_level + 1):
        ends = [
            p if p.level == level else _on_level(potential, p, arc.active, level) for p in (a, b)
        ]
        if (point := root_between(potential, ends[0], ends[1], arc.active, offset)) is None:
            break
        found = assess(potential, point)
        drift = (
            _uncertainty(potential, found, offset)
            * abs(b.value - a.value)
            / abs(offset(b) - offset(a))
        )
        if drift <= potential.tolerance * potential.box.size(found.z)[-1]:
            break
    return found


def _on_level(potential: Potential, point: Point, active: np.ndarray, level: int) -> Point:
    finer = potential.evaluate(point.z, active, level)
    finer.tangent, finer.error = point.tangent, point.error
    return finer


def _uncertainty(potential: Potential, point: Point, offset: Callable[..., float]) -> float:
    """The uncertainty of `offset` at a state, from the state's error and from the other rules."""
    z = potential.box.move(
        point.z, potential.box.inward(point.z) * (point.error + 2 * EPS * np.abs(point.z))
    )
    probes = range(1, 1 + potential.problem.averages.probes)
    others = [offset(replace(point, z=z)), *(offset(point, probe) for probe in probes)]
    return 2 * float(np.fmax.reduce(np.abs(np.array(others) - offset(point)), initial=0.0))
