"""The units that bring a model's numbers closest to 1, as in the equilibration of a matrix.

Each number with a dimension gives a linear equation for the logarithms of the units. These are
solved for the least sum of absolute residuals, so that one tiny field does not shift them.
"""

from functools import partial

import numpy as np
from jaxtyping import Float

from statmech_jax._jax.arrays import Array, Index, cond, fori_loop, namespace, without_derivatives
from statmech_jax.core.problem import Problem, Values, unit_key
from statmech_jax.core.rescaling import rescaled
from statmech_jax.solver.local.pivoted import solve_pivoted
from statmech_jax.solver.units.dimensions import (
    MODERATE,
    NEGLIGIBLE,
    Dimensions,
    decades_of,
    dimensions_of,
)

PURE = 1e3  # the weight of a control of moderate size, which is as good as a pure number
PRIOR = 1e-3  # that of the unit 1, which decides what the numbers leave open
REWEIGHTINGS = 20  # of the least squares; each takes about half of what is left of a residual

PerInput = Float[Array, "inputs points"]


def in_own_units(
    problem: Problem, varying: Values, shared: Values, count: int
) -> tuple[Problem, Values]:
    """The problem in the units of each point, and those as further controls."""
    units = _units(problem, varying, shared, count)
    controls = {unit_key(name): unit for name, unit in units.items()}
    return rescaled(problem, dict.fromkeys(units)), controls


def in_units_at(problem: Problem, controls: Values) -> Problem:
    """The problem in the units of one point, wherever it is evaluated."""
    return rescaled(
        problem, {n: unit.item() for n, unit in _units(problem, {}, controls, 1).items()}
    )


def _units(problem: Problem, varying: Values, shared: Values, count: int) -> Values:
    """Those that may not be 1, as powers of 2. A family chooses its working variables itself."""
    if problem.model.reparametrization or not count:
        return {}
    closed = {name: value for name, value in shared.items() if name not in problem.dims}
    dimensions = problem.cached(dimensions_of, lambda: dimensions_of(problem, closed))
    if not dimensions.unknowns:
        return {}
    inputs = without_derivatives({name: (varying | shared)[name] for name in dimensions.inputs})
    xp = namespace(inputs)
    own = lambda n, v: decades_of(v, tuple(range(n in varying, v.ndim))) + xp.zeros(count)
    decades = xp.array([own(n, inputs[n]) for n in dimensions.inputs]).reshape(len(inputs), count)
    is_extreme = (abs(decades) > MODERATE) & (abs(decades) < NEGLIGIBLE)
    is_needed, fit = is_extreme.any() | dimensions.decades.any(), partial(_fit, dimensions)
    if xp is not np:
        ones = xp.ones((len(dimensions.unknowns), count))
        units = cond(is_needed, lambda: fit(decades), lambda: ones)
        return dict(zip(dimensions.unknowns, units, strict=True))
    if not is_needed:
        return {}
    # On a grid, few points differ in their orders of magnitude.
    kinds = np.sqrt(np.pi + np.arange(len(decades))) @ decades.clip(min=-NEGLIGIBLE).round()
    _, first, kind = np.unique(kinds, return_index=True, return_inverse=True)
    units = zip(dimensions.unknowns, fit(decades[:, first]), strict=True)
    return {name: unit[kind] for name, unit in units if (unit != 1).any()}


def _fit(dimensions: Dimensions, decades: PerInput) -> Float[Array, "unknowns points"]:
    """The units, by iteratively reweighted least squares."""
    xp, decades = namespace(decades), decades.clip(min=-NEGLIGIBLE).round()
    unknowns, is_pure = np.array([*dimensions.unknowns.values()]), abs(decades) <= MODERATE
    powers = np.vstack([*dimensions.inputs.values(), dimensions.constants, unknowns])
    fixed = lambda a, prior: (
        xp.zeros(decades.shape[1]) + np.append(a, [prior] * len(unknowns))[:, None]
    )
    sizes = xp.vstack([xp.where(is_pure, 0, decades), fixed(dimensions.decades, 0)])
    weights = xp.where(is_pure, PURE, abs(decades) < NEGLIGIBLE)
    weights = xp.vstack([weights, fixed(dimensions.weights, PRIOR)])
    ridge = PRIOR**3 * np.eye(powers.shape[1])[..., None]  # for a unit that nothing has

    def reweighted(turn: Index, units: Array) -> Array:
        shares = weights / (1 + (turn > 0) * abs(powers @ units - sizes))
        normal = xp.einsum("ki,kj,kp->ijp", powers, powers, shares) + ridge
        return solve_pivoted(normal, powers.T @ (shares * sizes))

    found = unknowns @ fori_loop(0, REWEIGHTINGS, reweighted, powers.T @ (0.0 * sizes))
    bits = (found.clip(-NEGLIGIBLE, NEGLIGIBLE) * np.log2(10)).round().astype(np.int32)
    return xp.ldexp(xp.ones_like(found), xp.where(abs(found) > MODERATE + 0.5, bits, 0))
