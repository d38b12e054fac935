"""Where a result takes a given value along the arcs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import scipy  # its submodules load on first use

from statmech_jax.core.controls import as_float
from statmech_jax.core.names import suggest
from statmech_jax.core.precision import EPS
from statmech_jax.phases.conditions import Condition
from statmech_jax.phases.equilibrium import Equilibrium, Event
from statmech_jax.phases.graph import Arc, root_between
from statmech_jax.phases.landscape import Landscape, Point
from statmech_jax.phases.newton import assess


def levels(equilibrium: Equilibrium, name: str, value: float, among: str) -> list[Event]:
    """The events of `Diagram.where`."""
    land = equilibrium.land
    index, target = _index(land, name), as_float("value", value)
    if target.ndim or not np.isfinite(target):
        raise ValueError(f"value = {value!r} must be one finite number.")
    if among not in ("equilibrium", "stable", "all"):
        raise ValueError(f"among = {among!r} must be 'equilibrium', 'stable' or 'all'.")

    def offset(point: Point, probe: int = 0) -> float:
        return float(land.observe(point.z, point.level, probe)[index] - target)

    events: list[Event] = []
    for arc in equilibrium.network.arcs if among == "all" else equilibrium.stable:
        for point, error in _zeros(arc, offset):
            is_new = all(land.box.distance(point.z, e.points[0].z) > 1e-8 for e in events)
            if is_new and (among != "equilibrium" or equilibrium.holds(arc, point.value)):
                condition = Condition("level", tuple(arc.held.tolist()), result=index)
                events.append(Event("level", point.value, error, (point,), (condition,)))
    return sorted(events, key=lambda event: event.value)


def _index(land: Landscape, name: str) -> int:
    shown = land.chart.shown
    known = [*land.chart.problem.results, "free_energy"]
    if name not in known:
        raise KeyError(f"The diagram has no result {name!r}. {suggest(name, known)}")
    if shown.dims[name]:
        raise ValueError(
            f"{name} has shape {shown.dims[name]}: return one entry as a scalar observable."
        )
    return shown.slices[name].start


def _zeros(arc: Arc, offset: Callable[..., float]) -> Iterator[tuple[Point, float]]:
    """The isolated zeros of `offset` on an arc, with their errors in the control."""
    land = arc.land
    samples = [(point, offset(point)) for point in arc.points]
    # Two zeros may hide next to a sample at which the offset turns back.
    for (a, low), (_, middle), (b, high) in zip(samples, samples[1:], samples[2:], strict=False):
        pair = np.abs([low, high])
        if low * middle > 0 < high * middle and abs(middle) < min(
            pair.min(), 3 * (pair.max() - abs(middle))
        ):
            scaled = lambda value, unit=middle: offset(arc.at(value)) / unit
            accuracy = {"xatol": 1e-7 * abs(b.value - a.value)}
            best = scipy.optimize.minimize_scalar(
                scaled, bounds=sorted((a.value, b.value)), method="bounded", options=accuracy
            )
            point = arc.at(float(best.x))  # type: ignore
            samples = sorted([*samples, (point, offset(point))], key=lambda s: s[0].value)
    size = max((abs(value) for _, value in samples if np.isfinite(value)), default=0.0)
    flat = 64 * EPS * size
    if size < 1e-14 and all(
        abs(value) <= 4 * _blur(land, point, offset) for point, value in samples[1::5]
    ):
        return
    for (point, value), (_, inner) in ((samples[0], samples[1]), (samples[-1], samples[-2])):
        if abs(value) <= flat + _blur(land, point, offset) < 1e-3 * abs(inner):
            yield point, float(point.error[-1] + EPS * abs(point.value))
    signed = [sample for sample in samples if sample[1] != 0 and np.isfinite(sample[1])]
    for (a, low), (b, high) in pairwise(signed):
        if low * high < 0 and (point := _refined(arc, a, b, offset)):
            blur = _blur(land, point, offset)
            # A pole or a step changes sign too.
            if abs(offset(point)) <= 1e-6 * min(abs(low), abs(high)) + 4 * blur + flat:
                slope = abs(b.value - a.value) / abs(high - low)
                yield point, float((abs(offset(point)) + blur) * slope + point.error[-1])


def _refined(arc: Arc, a: Point, b: Point, offset: Callable[..., float]) -> Point | None:
    """The zero between two samples, on a rule that is fine enough for the result as well."""
    land, found = arc.land, None
    for level in range(max(a.level, b.level), land.chart.problem.averages.max_level + 1):
        ends = [p if p.level == level else _on_level(land, p, arc.held, level) for p in (a, b)]
        if (point := root_between(land, ends[0], ends[1], arc.held, offset)) is None:
            break
        found = assess(land, point)
        drift = _blur(land, found, offset) * abs(b.value - a.value) / abs(offset(b) - offset(a))
        if drift <= land.tolerance * land.box.size(found.z)[-1]:
            break
    return found


def _on_level(land: Landscape, point: Point, held: np.ndarray, level: int) -> Point:
    finer = land.evaluate(point.z, held, level)
    finer.tangent, finer.error = point.tangent, point.error
    return finer


def _blur(land: Landscape, point: Point, offset: Callable[..., float]) -> float:
    """The uncertainty of `offset` at a state, from the state's error and from the other rules."""
    z = land.box.move(point.z, land.box.inward(point.z) * (point.error + 2 * EPS * np.abs(point.z)))
    probes = range(1, 1 + land.chart.problem.averages.probes)
    others = [offset(replace(point, z=z)), *(offset(point, probe) for probe in probes)]
    return 2 * float(np.fmax.reduce(np.abs(np.array(others) - offset(point)), initial=0.0))
