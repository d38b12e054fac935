"""Dimensional analysis of a model's program.

The terms of a sum have one dimension, and the argument of a function such as exp has none. A number
of moderate size, such as the 2 in m²/2, is taken to be pure. So is whatever goes into an operation
that is not known here, which leaves it the unit 1. In most models nothing then has a dimension.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Float

from statmech_jax._jax.arrays import Array, Scalar, namespace
from statmech_jax._jax.programs import Program, is_call, scan_parts, subprograms, trace_program
from statmech_jax.bounds.rules import CHOICES, LINEAR, MOVES
from statmech_jax.core.problem import FREE_ENERGY, RESIDUALS, Problem, Values, shapes_of
from statmech_jax.core.refinement import AVERAGE, CHEAPEST

MODERATE = 4  # decades from 1
NEGLIGIBLE = 100  # decades beyond which a number only stands for 0 or for infinity
# Weights, where that of a control is 1. A number that is only added may be a guard, as in
# log(x + 1e-12), and so says less than the logarithm, whose argument tends to be pure.
ADDED, LOGARITHM = 0.5, 0.8

_ALIKE = {*MOVES, *LINEAR, *CHOICES, "cummax", "cummin"}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_SIGNS = ("sign", "is_finite", "argmax", "argmin")
_POWERS = {"sqrt": 1 / 2, "rsqrt": -1 / 2, "cbrt": 1 / 3, "square": 2, "cholesky": 1 / 2}

Dimension = dict[Hashable, float] | None
"""The power of each name or constant in it. Zero and infinity, which have any, have `None`."""


class Dimensions(NamedTuple):
    """The powers of the model's independent units, which lie along the last axes.

    Attributes:
        unknowns: Those in each order parameter, and in f, that has a dimension.
        inputs: Those in each control, and in each traced value that the model closes over.
        constants: Those in its constants and in the arguments of its logarithms.
        decades: The size that each of the last has.
        weights: How much that says.
    """

    unknowns: dict[str, Float[np.ndarray, " units"]]
    inputs: dict[str, Float[np.ndarray, " units"]]
    constants: Float[np.ndarray, "constants units"]
    decades: Float[np.ndarray, " constants"]
    weights: Float[np.ndarray, " constants"]


class _Numbers(dict):
    """The dimension of a constant vector. It may only carry unrelated numbers to an integrand."""

    entries: np.ndarray


def decades_of(value: Array, axes: tuple[int, ...] | None = None) -> Scalar:
    """The logarithm of its largest finite modulus, which is -inf if that is 0."""
    xp = namespace(value)
    with np.errstate(divide="ignore"):
        return xp.log10(xp.where(xp.isfinite(value), abs(value), 0.0).max(axes, initial=0.0))


def dimensions_of(problem: Problem, closed: Values) -> Dimensions:
    """Those of a model that closes over values like these."""

    def function(x: Values, params: Values) -> tuple[Scalar, Any]:
        f, observables = problem.evaluate(x, params, CHEAPEST)
        ends = [x[n] - part[n](x, params) for part in (problem.lower, problem.upper) for n in x]
        return f, (observables.get(RESIDUALS), ends)

    x, params = shapes_of(problem.variables), shapes_of(problem.model.controls)
    params |= {n: jax.ShapeDtypeStruct(v.shape, v.dtype) for n, v in closed.items()}
    analysis, program = _Analysis(), trace_program(function, x, params)[0]
    f = analysis.run(program, [{name: 1} for name in (*sorted(x), *sorted(params))])[0]
    names = [*x, *params, *range(len(analysis.decades))]
    table = lambda rows: np.reshape([[d.get(n, 0) for n in names] for d in rows], (-1, len(names)))
    basis = _null_space(table(analysis.pure))
    powers = lambda rows: (table(rows) @ basis).round(9)

    def named(dimensions: dict[str, Any]) -> dict[str, np.ndarray]:
        rows = zip(dimensions, powers(dimensions.values()), strict=True)
        return {name: row for name, row in rows if row.any()}

    constants = powers([*({k: 1} for k in range(len(analysis.decades))), *analysis.logarithms])
    decades = np.array([*analysis.decades, *[0.0] * len(analysis.logarithms)])
    weights = np.array([*analysis.weights, *[LOGARITHM] * len(analysis.logarithms)])
    kept = constants.any(1)
    return Dimensions(
        named({name: {name: 1} for name in x} | {FREE_ENERGY: f or {}}),
        named({name: {name: 1} for name in params}),
        *(part[kept] for part in (constants, decades, weights)),
    )


def _null_space(rows: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(rows.T @ rows)
    return vectors[:, values < 1e-9]


def _product(*factors: tuple[Dimension, float]) -> Dimension:
    """That of some factors, each with its exponent."""
    found: dict[Hashable, float] = {}
    for dimension, exponent in factors:
        if dimension is None:
            return None
        for name, power in dimension.items():
            found[name] = found.get(name, 0) + exponent * power
    return {name: power for name, power in found.items() if power}


class _Analysis:
    """Reads programs, and collects what they say.

    Attributes:
        pure: Products that have no dimension.
        logarithms: The dimensions of their arguments.
        decades: The size of each constant that is not moderate. Its place here is its name.
        weights: How much that size says.
    """

    def __init__(self) -> None:
        self.pure: list[dict[Hashable, float]] = []
        self.logarithms: list[dict[Hashable, float]] = []
        self.decades: list[float] = []
        self.weights: list[float] = []

    def run(self, program: Program, arguments: Sequence[Dimension]) -> list[Dimension]:
        return program.interpret(self.step, arguments, self.constant)

    def constant(self, value: Any) -> Dimension:
        if not jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact):
            return {}
        dimension = self.of_size(float(decades_of(np.asarray(value))))
        if np.size(value) > 1 and np.any(value):
            dimension = _Numbers(dimension or {})
            dimension.entries = np.asarray(value)
        return dimension

    def of_size(self, size: float) -> Dimension:
        if not MODERATE < abs(size) < NEGLIGIBLE:
            return {} if abs(size) <= MODERATE else None
        self.decades.append(size)
        self.weights.append(1.0)
        return {len(self.decades) - 1: 1}

    def alike(self, *terms: Dimension) -> Dimension:
        """The one dimension of some terms."""
        first, *others = [term for term in terms if term is not None] or [None]
        self.pure += filter(None, (_product((first, 1), (other, -1)) for other in others))
        for term in (first, *others) if others else ():
            if term and len(term) == 1 and isinstance(name := next(iter(term)), int):
                self.weights[name] = ADDED
        return first

    def step(self, eqn: JaxprEqn, operands: list[Dimension]) -> list[Dimension]:
        programs = [*subprograms(eqn).values()]
        if is_call(eqn):
            return self.run(programs[0], operands)
        numbers = operands[0] if eqn.primitive.name == "unstack" else None
        if isinstance(numbers, _Numbers) and numbers.entries.size == len(eqn.outvars):
            return [*map(self.constant, numbers.entries.ravel())]
        if eqn.primitive.name == "cond":
            return [*map(self.alike, *(self.run(branch, operands[1:]) for branch in programs))]
        if eqn.primitive.name == "scan":
            carry, found = scan_parts(eqn, operands)[1], self.run(programs[0], operands)
            return [*map(self.alike, carry, found), *found[len(carry) :]]
        if eqn.primitive.name == AVERAGE:
            task = eqn.params["task"]
            mean, cov, closed, _ = task.arguments.unflatten(operands)
            x = self.alike(mean, _product((cov, 1 / 2)))
            return [self.alike(*self.run(task.f.program, [*closed, x])), {}]
        floats = [d for d, atom in zip(operands, eqn.invars, strict=True) if _is_float(atom)]
        found = self.of_primitive(eqn, floats)
        return [found if _is_float(variable) else {} for variable in eqn.outvars]

    def of_primitive(self, eqn: JaxprEqn, operands: list[Dimension]) -> Dimension:
        name = eqn.primitive.name
        if not operands or name in _SIGNS:
            return {}
        if name in _ALIKE or name in _COMPARISONS:
            return self.alike(*operands)
        if name in ("mul", "dot_general", "div"):
            return _product((operands[0], 1), (operands[-1], -1 if name == "div" else 1))
        if name == "pow" and isinstance(exponent := eqn.invars[1], Literal):
            return _product((operands[0], float(exponent.val)))
        if name in _POWERS or name == "integer_pow":
            return _product((operands[0], _POWERS.get(name) or eqn.params["y"]))
        (self.logarithms if name == "log" else self.pure).extend(filter(None, operands))
        return {}


def _is_float(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, jnp.inexact)
