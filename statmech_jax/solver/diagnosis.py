"""Names the operation that makes a model NaN, for the warning about a point that has failed."""

import linecache
from itertools import takewhile

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from statmech_jax._jax.arrays import Array, is_traced, without_derivatives
from statmech_jax._jax.compilation import Kernel, Optimization
from statmech_jax._jax.graph import Operation, Value, flatten
from statmech_jax._jax.programs import is_users, subprograms
from statmech_jax.core import tracing
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import AVERAGE, CHEAPEST
from statmech_jax.core.sketch import sketch_of
from statmech_jax.solver.chart import PerScalar, split
from statmech_jax.solver.landscape import Landscape, expand
from statmech_jax.solver.search.starts import moderate_positions

POSITIONS = 16
FIELDS = (-12.0, -1.9, 0.7, 2.3, 12.0)  # of an average, in standard deviations

EQUAL_EIGENVALUES = (
    "JAX's derivatives of eigenvectors, and its second ones of eigenvalues, divide by the gaps, "
    "and fail at equal eigenvalues. Diagonalise each symmetry sector apart, or split the levels "
    "by adding 1e-8 * jnp.diag(jnp.arange(n)) to the matrix"
)
_OVERFLOWS = {
    "exp": "Write 1 / (exp(x) + 1) as jax.nn.sigmoid(-x), and the logarithm of a sum of "
    "exponentials with jnp.logaddexp",
    "cosh": "Write log(2 * cosh(x)) as sm.special.log2cosh(x), and a ratio with jnp.tanh",
}
_OVERFLOWS |= {"expm1": _OVERFLOWS["exp"], "sinh": _OVERFLOWS["cosh"]}


def why_nan(problem: Problem, closed: Values, controls: Values) -> str | None:
    """What makes f or its first two derivatives NaN at one point, if they are in its domain."""
    if is_traced(params := without_derivatives(controls | closed)):
        return None
    r = moderate_positions(POSITIONS, problem.size)
    varying = {
        n: np.repeat(params[n][..., None], POSITIONS, -1) for n in controls if not problem.dims[n]
    }
    shared = {n: value for n, value in params.items() if n not in varying} | problem.constants
    expansion = Landscape(problem, varying, shared, CHEAPEST).expansion(r)
    lanes = [np.isnan(part).reshape(-1, POSITIONS) for part in jax.tree.leaves(expansion)]
    if not (is_nan := np.concatenate(lanes).any(0)).any():
        return None
    here = r[:, is_nan][:, np.abs(np.log(r[:, is_nan])).max(0).argmin()]  # the most central
    chain = _chain(problem.for_level(0), params, here)
    is_hidden = chain and (chain[-1].name == AVERAGE or subprograms(chain[-1].equation))
    if is_hidden and problem.averages.present and not closed:
        # The loops of an average hide its integrand, which a sketch writes out.
        chain = _chain(sketch_of(problem, FIELDS)[0], params, here) or chain
    found = f"the model or its derivatives are NaN at {is_nan.sum()} of {POSITIONS} trial states"
    is_meant = chain and chain[-1].name == "select_n"  # as in where(is_valid, value, nan)
    return f"{found}: {_blame(chain)}" if chain and not is_meant else found


def _chain(problem: Problem, params: Values, r: PerScalar) -> list[Operation]:
    """The operation that first gives NaN, and those that led from finite numbers to its infinity.

    It is followed back from the result, so a NaN that `jnp.where` discards is not blamed.
    """
    expansion = lambda r, params: expand(problem, params, CHEAPEST, split(problem, r))
    graph = flatten(expansion, r, params)
    values = [(node, i) for node in graph.order for i in range(len(node.equation.outvars))]

    def flags(*leaves: Array) -> Bool[Array, "2 values"]:
        known = {node: [leaf] for node, leaf in zip(graph.arguments, leaves, strict=True)}
        for node in graph.order:
            known[node] = node.apply(known)
        floats = [known[node][i] for node, i in values]
        floats = [a if jnp.issubdtype(a.dtype, jnp.inexact) else 0.0 for a in floats]
        return jnp.array([[test(a).any() for a in floats] for test in (jnp.isnan, jnp.isinf)])

    found = np.asarray(Kernel(flags, Optimization.NONE)(*jax.tree.leaves((r, params))))
    nans, infinities = ({v for v, has in zip(values, row, strict=True) if has} for row in found)
    origin = _followed(graph.outputs, nans)[-1:]
    return origin + _followed(origin[0].inputs, infinities) if origin else []


def _followed(start: tuple[Value, ...] | list[Value], marked: set[Value]) -> list[Operation]:
    """A path from `start` toward the arguments, along marked values."""
    path: list[Operation] = []
    while value := next((v for v in start if v in marked), None):
        path.append(value[0])
        start = value[0].inputs
    return path


def _blame(chain: list[Operation]) -> str:
    first, where = chain[-1], _source(chain[-1])
    frames = first.equation.source_info.traceback.frames
    if any(frame.function_name in ("eigh", "svd") for frame in frames):
        return f"a matrix has equal eigenvalues{where}. {EQUAL_EIGENVALUES}"
    name = "a loop or a branch" if subprograms(first.equation) else first.name
    name = name.replace(AVERAGE, "an average")
    if len(chain) == 1:
        return f"{name} gives NaN{where}"
    if name in _OVERFLOWS:
        return f"{name} overflows{where}. {_OVERFLOWS[name]}"
    return f"{name} gives an infinity{where}"


def _source(operation: Operation) -> str:
    """The line of the user's that an operation stems from."""
    frames = operation.equation.source_info.traceback.frames
    for frame in takewhile(lambda frame: frame.file_name != tracing.__file__, frames):
        if is_users(frame.file_name):
            line = linecache.getline(frame.file_name, frame.line_num).strip()
            return f" in `{line}`" if line else f" in {frame.function_name}, line {frame.line_num}"
    return ""
