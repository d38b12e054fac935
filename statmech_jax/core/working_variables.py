"""The decorator for a model that is solved in working variables, and shows others."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

from statmech_jax.core.model import Model, require_model
from statmech_jax.core.names import suggest
from statmech_jax.core.options import TOLERANCE
from statmech_jax.core.reparametrization import Reparametrization, Seed, Successors

RESOLUTION = 0.05  # of the model's tolerance: a step of a soft variable that may be rounding


def reparametrize(
    state: Iterable[str],
    seed: Seed | None = None,
    *,
    free_energy: str | None = None,
    boundary: str | None = None,
    followers: Iterable[str] = (),
    formula: Callable[..., Any] | None = None,
    error: str | None = None,
    soft: Iterable[str] = (),
    successors: Successors | None = None,
) -> Callable[[Model], Model]:
    """Decorate a model that is written in working variables, to show others in their place.

    Its solutions then hold its observables alone, less those whose names begin with `_`. An
    observable may restate a working variable.

    Args:
        state: The observables that stand for the order parameters: `initial=` takes them, and
            `.error` speaks of them.
        seed: `seed(initial, controls)` gives starting values of working variables at one point,
            from any non-empty part of `state`. Those that it leaves out start as usual. Without
            it `initial=` changes nothing, which suits a model with one state.
        free_energy: An observable to show as the free energy, if f is a stand-in for it with the
            same equilibrium.
        boundary: An observable that is not zero where the state lies on an end of a domain that
            the working variables do not show.
        followers: Working variables with one extremum given the others. The search does not
            spread its starts over them.
        formula: The free energy in the shown variables, to be what calling the model evaluates.
        error: An observable with an error of `state` that only the model knows, such as that of
            an extrapolation. `.error` covers it, and above the tolerance the point is `INEXACT`.
        soft: Working variables in which f is nearly flat by its nature, and not only at a
            transition. A state on their end is not `CRITICAL`, and the solver takes steps that suit
            an ill-conditioned f.
        successors: Further starts, which the model builds from each state that is found.

    Examples:
        >>> import statmech_jax as sm
        >>> import jax.numpy as jnp
        >>> @sm.extend.reparametrize(["volume"], lambda given, _: {"n": 1 / given["volume"]})
        ... @sm.model(n=sm.Min(0))
        ... def ideal_gas(n, T, P):
        ...     return P / n + T * jnp.log(n), {"volume": 1 / n}
        >>> print(sm.solve(ideal_gas, T=3, P=2)["volume"].round(10))
        1.5
    """
    names = lambda given: (given,) if isinstance(given, str) else tuple(given)
    change = Reparametrization(
        state=names(state),
        seed=seed,
        free_energy=free_energy,
        boundary=boundary,
        followers=names(followers),
        formula=formula,
        error=error,
        successors=successors,
        regular_ends=names(soft),
    )
    if not change.state:
        raise ValueError(
            "state is empty: name the observables that stand for the order parameters."
        )

    def decorate(inner: Model) -> Model:
        require_model(inner)
        roles = {"followers": change.followers, "soft": change.regular_ends}
        roles["successors"] = tuple(successors.starts) if successors else ()
        for role, named in roles.items():
            for name in named:
                if name not in inner.variables:
                    raise ValueError(
                        f"{role} has {name!r}, which is no order parameter of {inner.name}. "
                        f"{suggest(name, inner.variables)}"
                    )
        return replace(inner, reparametrization=_with_soft_steps(change, inner))

    return decorate


def _with_soft_steps(change: Reparametrization, inner: Model) -> Reparametrization:
    """With the settings of the Newton step that the soft variables call for."""
    senses = {n: v.sense for n, v in inner.variables.items() if n in change.regular_ends}
    if not senses:
        return change
    outermost = next(groupby(senses, senses.get))[1]
    return replace(
        change,
        coupled=tuple(name for name in outermost if senses[name]),
        resolution=RESOLUTION * (inner.options.tolerance or TOLERANCE),
    )
