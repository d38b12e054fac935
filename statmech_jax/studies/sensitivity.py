"""How a result responds to each control."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.model import Model
from statmech_jax.core.names import ByName, spelt
from statmech_jax.core.options import Options
from statmech_jax.core.retracing import trace
from statmech_jax.core.solution import Solution, draw
from statmech_jax.solver.report import report
from statmech_jax.studies.derivatives import differentiate
from statmech_jax.studies.layout import gradient_name, real_results

if TYPE_CHECKING:
    import xarray


@jax.tree_util.register_pytree_node_class
class Sensitivity(ByName[Array]):
    """The derivatives of one result, as a dict by control.

    Each has the broadcast shape of the controls, followed by the result's own shape and the
    control's.

    Attributes:
        result: The name of the result.
        log: Whether they are logarithmic derivatives.
        solution: The states at which they are taken, with their statuses.
    """

    def __init__(self, derivatives: Any, result: str, log: bool, solution: Solution) -> None:
        super().__init__(derivatives)
        self.result, self.log, self.solution = result, log, solution

    def plot(self, x: str | None = None, *, ax: Any = None) -> Any:
        """Draw bars for one point, or curves along one axis, and return the matplotlib axes.

        Args:
            x: The control on the horizontal axis; by default the first one that varies.
            ax: The axes to draw in; by default those of a new figure.
        """
        return draw(self, x, ax=ax)

    def to_xarray(self) -> "xarray.Dataset":
        """The solution's Dataset, with each derivative as `d_<result>_d_<control>`.

        Logarithmic ones are `d_ln_<result>_d_ln_<control>`.
        """
        dataset, ln = self.solution.to_xarray(), "ln_" * self.log
        for control, slope in self.items():
            count = self.solution[control].ndim - self.solution.status.ndim
            own = dataset[control].dims[dataset[control].ndim - count :]
            # The result may run along the same dimensions, and xarray wants each one once.
            along = dataset[self.result].dims
            dims = (*along, *(f"{dim}_{control}" if dim in along else dim for dim in own))
            dataset[gradient_name(ln + self.result, ln + control)] = dims, np.asarray(slope)
        return dataset

    def tree_flatten(self) -> tuple[Any, Any]:
        return (tuple(self.values()), self.solution), (tuple(self), self.result, self.log)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Sensitivity":
        (names, result, log), (values, solution) = static, leaves
        return cls(zip(names, values, strict=True), result, log, solution)


def sensitivity(
    model: Model,
    result: str,
    /,
    *,
    log: Any = None,
    options: Options | None = None,
    **controls: Any,
) -> Sensitivity:
    """The derivative of a result in every control, at every point, from one solve.

    Args:
        model: The model.
        result: An order parameter, an observable or `"free_energy"`.
        log: If true, give d ln|result| / d ln|control|: the per cent by which the result changes
            with one per cent of the control. If the model has a control of this name, it is that.
        options: As for `solve`.
        **controls: As for `solve`. Those left at their defaults get a derivative too.

    Examples:
        >>> import statmech_jax as sm
        >>> slopes = sm.sensitivity(sm.classics.curie_weiss(), "m", T=3)
        >>> round(float(slopes["h"]), 10)
        0.5
    """
    problem = trace(model)[0]
    parts, result = real_results(problem, result), spelt(result, problem.results)
    if "log" in model.controls:
        controls, log = controls if log is None else {**controls, "log": log}, False
    if log not in (None, True, False):
        raise TypeError(f"log = {log!r} must be True or False.")
    pairs = tuple((part, name) for part in parts for name in model.controls)
    solution, slopes = differentiate(model, options, controls, pairs)
    report(model, solution)
    whole: Any = jax.lax.complex if len(parts) > 1 else jnp.asarray
    derivatives = {n: whole(*(slopes[part, n] for part in parts)) for n in model.controls}
    if log:
        derivatives = {
            n: _logarithmic(d, solution[result], solution[n], solution.status.ndim)
            for n, d in derivatives.items()
        }
    return Sensitivity(derivatives, result, bool(log), solution)


def _logarithmic(slope: Array, result: Array, control: Array, grid: int) -> Array:
    control = jnp.expand_dims(control, range(grid, result.ndim))
    return slope * control / jnp.expand_dims(result, range(result.ndim, slope.ndim))
