"""`tune`: the controls at which a result is best."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from statmech_jax._jax.arrays import is_traced, namespace, without_derivatives
from statmech_jax._jax.derivatives import batch_like, nan_tangent, preserve_custom_jvp
from statmech_jax._jax.interrupts import interruptible
from statmech_jax.core.abridged import in_full
from statmech_jax.core.alignment.align import align
from statmech_jax.core.complex_parts import wholes
from statmech_jax.core.controls import as_controls, as_float
from statmech_jax.core.labels import is_labelled
from statmech_jax.core.model import Model
from statmech_jax.core.names import spelt
from statmech_jax.core.options import Options, with_defaults
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.retracing import trace
from statmech_jax.core.solution import Solution, Status, has_state, has_values
from statmech_jax.solver.implicit.response import perturbed, push
from statmech_jax.solver.inputs import Call, Request, arguments_of, flattened, prepare
from statmech_jax.solver.report import report
from statmech_jax.solver.search.search import Equilibria
from statmech_jax.solver.solve import assemble, locate, solve_quietly
from statmech_jax.studies.layout import require_result, result_shapes
from statmech_jax.studies.objective import Objective, Places, in_each_lane, slopes, with_tuned
from statmech_jax.studies.optimum import NODES, Optimum, minimise

_ENDS = "the ends"  # beside the controls, the nearer end of each range
_DOUBT = (
    "the optimum may lie elsewhere. The result jumps, or has more wells than could be followed, or "
    "the model failed or was itself ambiguous inside the ranges. Plot it, and narrow the ranges"
)


def tune(
    model: Model,
    result: str,
    ranges: Mapping[str, tuple[Any, Any]],
    /,
    *,
    maximize: bool = False,
    options: Options | None = None,
    **controls: Any,
) -> Solution:
    """The equilibrium at the controls that minimise a result, at every point of the others.

    The result composes with `jit`, `vmap` and derivatives, which follow the optimum as it moves.

    Args:
        model: The model.
        result: An order parameter, an observable or `"free_energy"`, which is one real number.
        ranges: The finite ends of each control to tune, for up to six. They may be arrays.
        maximize: Whether the largest result is the best.
        options: As for `solve`.
        **controls: The other controls, as for `solve`.

    Returns:
        The solution there. `sol[name]` is the optimum of a control, and `sol.errors[name]` its
        error. The status is `BOUNDARY` where that is an end of its range.

    Examples:
        >>> import statmech_jax as sm
        >>> best = sm.tune(sm.classics.ridge(), "mse", {"lam": (1e-3, 10)}, alpha=2, noise=0.25)
        >>> print(best["lam"].round(8), best.converged)
        0.25 True
    """
    problem = trace(model)[0]
    result = _checked_result(problem, result)
    ends = _checked_ranges(model, ranges, controls)
    if maximize not in (True, False):
        raise TypeError(f"maximize = {maximize!r} must be True or False.")
    call = prepare(model, options, controls | {n: (a + b) / 2 for n, (a, b) in ends.items()})
    lower, upper = (_end(call, options, controls, ends, side) for side in (0, 1))
    if not call.request.count:
        return solve_quietly(call)
    plain = without_derivatives((call.request, lower, upper))
    if is_hidden := is_traced(plain):
        plain = jax.tree.map(jnp.asarray, plain)
        if not with_defaults(options, model.options).nested_lines:
            call = replace(call, problem=call.problem.for_level(0))
    sign, fixed = -1.0 if maximize else 1.0, replace(call, request=plain[0])
    objective = Objective(fixed, result, sign, tuple(ends), *plain[1:])
    with in_full(), interruptible(), np.errstate(all="ignore"):
        best = minimise(objective, jnp if is_hidden else np)
        return _solution(call, objective, best, lower, upper)


def _end(call: Call, options: Options | None, controls: Values, ends: Values, side: int) -> Places:
    """The lower or the upper ends at each point. Either may span the grid."""
    given = controls | {name: pair[side] + 0 * pair[1 - side] for name, pair in ends.items()}
    initial = with_defaults(options, call.problem.model.options).initial
    values = align(arguments_of(call.problem, given, initial)).values
    return namespace(values).stack([flattened(values[n], call.shape, ()) for n in ends], -1)


def _checked_result(problem: Problem, name: Any) -> str:
    if (name := spelt(name, problem.results)) in wholes(problem.results):
        raise ValueError(f"result {name!r} is complex: tune '{name}.real' or '{name}.imag'.")
    require_result(problem, name)
    if shape := result_shapes(problem)[name]:
        raise ValueError(f"result {name!r} has shape {shape}, but must be one number.")
    if name == "free_energy" and not problem.has_free_energy:
        raise ValueError(f"result {name!r} cannot be tuned: {problem.model.name} returns none.")
    return name


def _checked_ranges(model: Model, ranges: Any, controls: Values) -> dict[str, tuple[Any, Any]]:
    if not isinstance(ranges, Mapping) or not ranges:
        raise TypeError(f"ranges = {ranges!r} must map controls to ends, as {{'lam': (1e-5, 10)}}.")
    if len(ranges) > max(NODES):
        raise ValueError(f"ranges has {len(ranges)} controls, but may have at most {max(NODES)}.")
    found = {}
    for name, pair in as_controls(model, ranges).items():
        declared, where = model.controls[name], f"The range of {name}"
        if name in as_controls(model, controls):
            raise TypeError(f"{name} is both tuned and given: leave it out of one of them.")
        if declared.dims:
            raise ValueError(f"{name} has shape {declared.dims}, but only a number can be tuned.")
        if not hasattr(pair, "__len__") or isinstance(pair, str) or len(pair) != 2:
            raise TypeError(f"{where} is {pair!r}, but must be two ends, as (1e-5, 10).")
        found[name] = ends = tuple(
            end if is_labelled(end) else as_float(where, end) for end in pair
        )
        if is_traced(plain := without_derivatives((*ends, ends[1] - ends[0]))):
            continue
        lower, upper, width = plain
        if not (np.isfinite(width) & (width > 0)).all():
            raise ValueError(
                f"{where} is {pair!r}, but must have finite ends, the lower one first."
            )
        least, most = (declared._constant(side) for side in ("lower", "upper"))
        if (least is not None and (lower < least).any()) or (
            most is not None and (upper > most).any()
        ):
            raise ValueError(f"{where} is {pair!r}, which is outside its range [{least}, {most}].")
    return found


def _solution(
    call: Call, objective: Objective, best: Optimum, lower: Places, upper: Places
) -> Solution:
    """That of a new search at the optimum, with the optimum's status, errors and derivatives."""
    problem, names, xp = call.problem, objective.names, namespace(best)
    tuned, scale = objective.controls(np.arange(call.request.count), best.u)
    request = with_tuned(objective.call.request, names, tuned)
    found = locate(replace(call, request=request), with_states=True)
    is_invalid = (found.status == Status.INVALID) | ~(objective.lower < objective.upper).all(1)
    is_failed = (found.status == Status.FAILED) | (best.status == Status.FAILED)
    is_another = (objective.value(request, found) > best.most) & has_state(found.status)
    verdicts = [*map(int, (Status.INVALID, Status.FAILED, Status.AMBIGUOUS))]
    status = xp.select(
        [is_invalid, is_failed, is_another], verdicts, xp.maximum(found.status, best.status)
    )
    blank = lambda a: namespace(a, status).where(has_values(status), a.T, np.nan).T
    found = replace(
        found, status=status.astype(np.int32), results=jax.tree.map(blank, found.results)
    )
    if is_traced((call.request, lower, upper)):
        build = partial(_follower, problem, objective.result, names)
        given = {_ENDS: jnp.where(best.u > 0.5, upper, lower)}
        given |= call.request.shared | call.request.points.controls
        tuned = problem.cached((_follower, *build.args[1:]), build)(
            given, tuned, request, found, best
        )

    shaped = lambda a: {name: a[:, i].reshape(call.shape) for i, name in enumerate(names)}
    request = with_tuned(call.request, names, tuned)
    solution = assemble(
        replace(call, request=request, controls=call.controls | shaped(tuned)), found
    )
    report(problem.model, solution, _DOUBT, depth=1)  # it needs the controls of a failed point
    errors = shaped(blank(abs(scale) * best.error))
    return replace(
        solution,
        error=jnp.asarray(xp.stack([solution.error, *errors.values()]).max(0)),
        _values=solution._values | shaped(blank(tuned)),
        _errors=(solution._errors or {}) | errors,
    )


def _follower(problem: Problem, result: str, names: tuple[str, ...]) -> Callable[..., Places]:
    """The optimum as a function of the other controls, by the implicit function theorem."""

    @jax.custom_jvp
    def optimum(given: Values, tuned: Places, *fixed: PyTree) -> Places:
        return batch_like(tuned, given)

    @jax.jit
    def tangent(
        given: Values,
        dots: Values,
        tuned: Places,
        request: Request,
        found: Equilibria,
        best: Optimum,
    ) -> Places:
        def condition(given: Values, tuned: Places) -> Places:
            points = replace(
                request.points, controls={n: given[n] for n in request.points.controls}
            )
            moved = replace(request, points=points, shared={n: given[n] for n in request.shared})
            rates = slopes(problem, result, names, with_tuned(moved, names, tuned), found)
            return jnp.where(best.is_free, rates, tuned - given[_ENDS])

        is_bad = ~(best.is_regular & has_values(found.status))
        hessian = in_each_lane(lambda tuned: condition(given, tuned), tuned)
        hessian = jnp.where(is_bad[:, None, None], np.eye(len(names)), hessian)
        force = jnp.where(is_bad[:, None], 0, push(lambda p: condition(p, tuned), given, dots)[1])
        taint = push(lambda p: nan_tangent(is_bad, {n: p[n] for n in dots}), given, dots)[1]
        return taint[:, None] - (jnp.linalg.inv(hessian) * force[:, None]).sum(-1)

    def rule(primals: PyTree, dots: PyTree) -> tuple[Places, Places]:
        given, _, *fixed = primals
        tuned = preserve_custom_jvp(optimum)(*primals)
        return tuned, tangent(given, perturbed(dots[0]), tuned, *fixed)

    optimum.defjvp(rule, symbolic_zeros=True)
    return preserve_custom_jvp(optimum)
