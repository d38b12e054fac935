"""`average`: the average of a function over independent variables of any laws."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from statmech_jax.core.advice import explained
from statmech_jax.core.precision import require_float64
from statmech_jax.gaussian.checking import checked_unless_nested
from statmech_jax.gaussian.expect import expect
from statmech_jax.gaussian.joint import NESTED
from statmech_jax.gaussian.laws.continuous import Normal
from statmech_jax.gaussian.laws.discrete import Discrete, Mixture
from statmech_jax.gaussian.laws.law import Law
from statmech_jax.gaussian.laws.poisson import Poisson


def average(fn: Callable[..., Any], *laws: Law) -> Any:
    """The average of `fn` over independent variables, one for each law.

    It has the accuracy and the derivatives of `expect`, in the parameters of the laws too.

    Args:
        fn: A function of one number for each law. It returns a number, an array or a pytree.
        *laws: Those of `sm.laws`. Up to three may be other than `Discrete`.

    Returns:
        The average, with the structure of what `fn` returns. One that does not exist is NaN.

    Warns:
        ConvergenceWarning: Outside a model, if it does not reach ten digits.

    Examples:
        >>> import statmech_jax as sm
        >>> round(float(sm.average(lambda x: 1 / (x + 0.1), sm.laws.MarchenkoPastur(0.5))), 10)
        1.4833147735
    """
    require_float64()
    example = "as in sm.average(jnp.abs, sm.laws.StudentT(3))"
    if not callable(fn):
        raise TypeError(f"fn = {fn!r} must be a function, {example}.")
    if not laws:
        raise TypeError(f"sm.average needs at least one law, {example}.")
    for law in laws:
        if not isinstance(law, Law):
            raise TypeError(f"law = {law!r} must be one of sm.laws with its parameters, {example}.")
    if (count := sum(not _only(Discrete, law) for law in laws)) > NESTED:
        raise ValueError(
            f"There are {count} laws that are not Discrete, but sm.average takes at most {NESTED}. "
            "For more normal variables, use sm.expect with a vector mean."
        )
    compute = partial(_nested, fn, dict(enumerate(laws)), {})
    with explained("The function given to sm.average"):
        if not count:
            return compute()
        return checked_unless_nested("sm.average", compute, laws, count)


def _only(kind: type[Law], law: Law) -> bool:
    return (
        all(_only(kind, part) for part in law.laws)
        if isinstance(law, Mixture)
        else isinstance(law, kind)
    )


def _rank(law: Law) -> int:
    """Sums go outside, and the normal variables inside, where they smooth `fn` for the others."""
    order = (Mixture, Discrete, Poisson)
    return order.index(type(law)) if type(law) in order else len(order) + isinstance(law, Normal)


def _nested(fn: Callable[..., Any], laws: dict[int, Any], known: dict[int, Array]) -> Any:
    """The average over some arguments, by their positions, when the others are `known`."""
    if not laws:
        return fn(*(known[i] for i in sorted(known)))
    first = min(laws, key=lambda i: _rank(laws[i]))
    law, others = laws[first], {i: law for i, law in laws.items() if i != first}
    if isinstance(law, Mixture):
        return law._mixed(lambda part: _nested(fn, laws | {first: part}, known))
    if isinstance(law, Normal) and others:
        mean, var = (jnp.stack([getattr(law, n) for law in laws.values()]) for n in ("mean", "var"))
        return expect(lambda x: _nested(fn, {}, known | dict(zip(laws, x, strict=True))), mean, var)
    return law._average(lambda x: _nested(fn, others, known | {first: x}))
