"""Laws that are sums: of values, or of other laws."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from statmech_jax._jax.arrays import is_traced, namespace
from statmech_jax.core.controls import as_float
from statmech_jax.gaussian.laws.law import Function, Law, as_weights, required, weighted_sum


class Discrete(Law):
    """The law on some values, such as an empirical spectrum, or on one alone.

    Args:
        values: A number, or a list or an array of them. With more axes, each row is one value.
        weights: Their probabilities. By default they are equal.
    """

    values: Any
    weights: Any

    def __init__(self, values: ArrayLike | Sequence[Any], weights: Any = None) -> None:
        given = as_float("Discrete: values", values)
        given = given.reshape(1) if not given.ndim else given
        if not given.size:
            raise ValueError("Discrete: values is empty, but must hold at least one.")
        if not is_traced(given):
            fault = lambda _: "Discrete: values holds NaN."
            required(given, lambda v: ~np.isnan(v), fault, "")
        weights = as_weights(self, weights, len(given), "values")
        if not is_traced(weights) and not weights.all():
            given, weights = given[weights != 0], weights[weights != 0]
        self.values, self.weights = given, weights

    def _average(self, fn: Function) -> Any:
        return weighted_sum(self.weights, jax.vmap(fn)(jnp.asarray(self.values)))


class Mixture(Law):
    """One of several laws, each with its probability.

    Args:
        laws: A list of them. An atom is `Discrete(value)`.
        weights: Their probabilities. By default they are equal.
    """

    laws: tuple[Law, ...]
    weights: Any

    def __init__(self, laws: Sequence[Law], weights: Any = None) -> None:
        if not isinstance(laws, list | tuple) or not all(isinstance(law, Law) for law in laws):
            raise TypeError(
                f"Mixture: laws = {laws!r} must be a list of laws, such as "
                "[sm.laws.Discrete(0), sm.laws.Normal()]."
            )
        if not laws:
            raise ValueError("Mixture: laws is empty, but must hold at least one.")
        self.laws, self.weights = tuple(laws), as_weights(self, weights, len(laws), "laws")

    def _average(self, fn: Function) -> Any:
        return self._mixed(lambda law: law._average(fn))

    def _mixed(self, average: Callable[[Law], Any]) -> Any:
        """The weighted sum of `average(law)`. Laws of one kind share one program."""
        kinds: dict[Any, list[int]] = defaultdict(list)
        for i, law in enumerate(self.laws):
            if is_traced(self.weights) or self.weights[i]:
                leaves, tree = jax.tree.flatten(law)
                kinds[tree, *((a.shape, is_traced(a)) for a in leaves)].append(i)

        def part(members: list[int]) -> Any:
            laws = [self.laws[i] for i in members]
            if len(laws) == 1:
                values = jax.tree.map(lambda value: value[None], average(laws[0]))
            else:
                stack = lambda *each: namespace(each).stack(each)
                values = jax.vmap(average)(jax.tree.map(stack, *laws))
            return weighted_sum(self.weights[np.array(members)], values)

        return jax.tree.map(lambda *terms: sum(terms), *map(part, kinds.values()))
