"""A result of a model as a function of the controls that are tuned, from the model's own search."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from statmech_jax._jax.arrays import Array, is_traced, namespace
from statmech_jax._jax.blocks import take_rows
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.solution import Status, has_values
from statmech_jax.solver.implicit.eager import eager_tangents
from statmech_jax.solver.implicit.rule import differentiable
from statmech_jax.solver.inputs import Call, Request
from statmech_jax.solver.search.search import Equilibria
from statmech_jax.solver.search.starts import POSITION
from statmech_jax.solver.solve import locate

ROUGH = 1e-4  # the tolerance of a value that only shows where to look
_WIDE = 10.0  # the ratio of the ends of a range from which its scale is logarithmic

Places = Float[Array, "lanes tuned"]
"""In each range, from 0 at its lower end to 1 at its upper."""


class Evaluation(NamedTuple):
    """In each lane. The value is infinite where there is none.

    Attributes:
        r: The position of the state.
        x: Its order parameters, or none of them if the model has working variables of its own.
    """

    value: Float[Array, " lanes"]
    status: Int[Array, " lanes"]
    slopes: Places
    r: Float[Array, "lanes scalars"]
    x: Float[Array, "lanes entries"]


@dataclass(frozen=True)
class Objective:
    """What is minimised at each point of a call.

    Attributes:
        sign: -1 to maximise the result.
        names: The tuned controls, in the order of the last axis of `lower` and `upper`.
    """

    call: Call
    result: str
    sign: float
    names: tuple[str, ...]
    lower: Float[Array, "points tuned"]
    upper: Float[Array, "points tuned"]

    def controls(self, point: Int[Array, " lanes"], u: Places) -> tuple[Places, Places]:
        """Those at some places, and their slopes in the places."""
        xp, lower, upper = (
            namespace(u, self.lower, self.upper),
            self.lower[point],
            self.upper[point],
        )
        ratio = upper / xp.where(lower == 0, np.inf, lower)
        is_log = (ratio >= _WIDE) | ((ratio > 0) & (ratio <= 1 / _WIDE))
        span = xp.log(xp.where(is_log, ratio, 1))
        inside = xp.where(is_log, lower * xp.exp(span * u), lower + (upper - lower) * u)
        found = xp.where(u >= 1, upper, xp.clip(inside, lower, upper))
        return found, xp.where(is_log, span * found, upper - lower)

    @property
    def has_one_state(self) -> bool:
        """Whether the model asks for a single start, which may then lie at a state nearby."""
        return self.call.starts == 1 and not self.call.request.points.initial

    def at(
        self,
        point: Int[Array, " lanes"],
        u: Places,
        wanted: Bool[Array, " lanes"],
        near: Float[Array, "lanes scalars"] | None,
        is_rough: bool = False,
    ) -> Evaluation:
        """The evaluation where it is `wanted`, from states `near` it. A rough one has no slopes."""
        if namespace(u) is np and not wanted.all():
            found = self.at(*take_rows((point, u, wanted, near), wanted), is_rough=is_rough)
            return take_rows(found, np.maximum(np.cumsum(wanted) - 1, 0))
        xp, (controls, scale), request = namespace(u), self.controls(point, u), self.call.request
        points = replace(take_rows(request.points, point), present=wanted)
        if near is not None and self.has_one_state:
            points = replace(points, initial={POSITION: near})
        tolerance = xp.asarray(xp.maximum(request.tolerance, ROUGH * is_rough))
        request = with_tuned(
            replace(request, points=points, tolerance=tolerance), self.names, controls
        )
        found = locate(replace(self.call, request=request, shape=point.shape), with_states=True)
        rates = 0 * u
        if not is_rough:
            rates = (
                self.sign
                * scale
                * slopes(self.call.problem, self.result, self.names, request, found)
            )
            rates = xp.where((found.status == Status.UNBOUNDED)[:, None], 0, rates)
        value, x = self.value(request, found), _order_parameters(self.call.problem, found)
        return Evaluation(value, found.status, rates, found.state.states.r.T, x)

    def value(self, request: Request, found: Equilibria) -> Float[Array, " lanes"]:
        """That of some equilibria."""
        xp, given = (
            namespace(found),
            (found.results.f, found.results.values, request.points.controls),
        )
        value = self.sign * self.call.problem.shown(*given)[self.result]
        return xp.where(has_values(found.status) & ~xp.isnan(value), value, np.inf)


def _order_parameters(problem: Problem, found: Equilibria) -> Float[Array, "lanes entries"]:
    xp, lanes = namespace(found), len(found.status)
    names = () if problem.model.reparametrization else problem.variables
    parts = [found.results.values[name].reshape(lanes, -1) for name in names]
    return xp.concatenate([xp.zeros((lanes, 0)), *parts], 1)


def with_tuned(request: Request, names: tuple[str, ...], controls: Places) -> Request:
    """The request with other values of the tuned controls."""
    given = request.points.controls | dict(zip(names, controls.T, strict=True))
    return replace(request, points=replace(request.points, controls=given))


def slopes(
    problem: Problem, result: str, names: tuple[str, ...], request: Request, found: Equilibria
) -> Places:
    """The derivatives of a result in the tuned controls."""
    controls = request.points.controls
    if not is_traced((request, found)):

        def along(name: str) -> np.ndarray:
            unit: Values = {name: np.ones(request.count)}
            tangents = eager_tangents(problem, controls, request.shared, found, unit)
            return problem.shown(*tangents, controls)[result]

        return np.stack([along(name) for name in names], -1)

    def shown(tuned: Places) -> Array:
        moved = with_tuned(request, names, tuned)
        return problem.shown(*differentiable(problem, moved, found), controls)[result]

    return in_each_lane(shown, jnp.stack([controls[name] for name in names], -1))


def in_each_lane(function: Callable[[Places], Array], tuned: Places) -> Array:
    """The Jacobian of a function whose lanes are independent, with the tuned controls last."""
    along = lambda unit: jax.jvp(function, (tuned,), (jnp.broadcast_to(unit, tuned.shape),))[1]
    return jax.vmap(along, 0, -1)(jnp.eye(tuned.shape[-1]))
