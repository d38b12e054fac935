"""The kernel of an activation that is given as a JAX function."""

import inspect
from collections.abc import Callable
from functools import cache, cached_property, partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from statmech_jax.extend import declare_average, is_traced, require_float64
from statmech_jax.scm import kinks, mehler
from statmech_jax.scm.kernels import Kernel
from statmech_jax.scm.quadrature import (
    PanelRule,
    Unit,
    correlation,
    fall,
    moments,
    remainder,
    tabulate,
)

ACCURACY = 1e-13
"""What the quadrature aims for, relative to the variance of g."""

_BLOCK = 2**14
_LAST_LEVEL = 4
_LAST_TRACED_LEVEL = 2  # this table is made again for every point
_TAKEN = (
    *("valid", "options", "status", "error", "free_energy"),
    *("alpha", "beta", "N", "K", "M", "Q", "R", "S", "C", "T", "r", "q", "p", "activation"),
    *("eps_g", "eps_t", "eps_g_dropped", "entropy", "replicon"),
    *("gap", "tilt", "lag", "spread", "melt", "melt_of_sum"),
)
# Part of the key of JAX's caches, so that a jitted function reads its globals for each new table.
_tabulating = jax.make_user_context(None)
_NUMBER = jax.ShapeDtypeStruct((), np.float64)


class FunctionKernel:
    """Calling this with the function's parameters gives its `Kernel`.

    Attributes:
        parameters: The defaults of the arguments that become controls, by the controls' names.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        require_float64()
        self.function, self._token = function, object()
        own = _parameters(function)
        self._own_names = {(f"activation_{n}" if n in _TAKEN else n): n for n in own}
        self.parameters = {control: own[n] for control, n in self._own_names.items()}
        closes_over_tracer = self._check_trace()
        self._known = not closes_over_tracer and inspect.Parameter.empty not in own.values()
        self._counts = self._count_kinks()
        self._level = self._first_level()
        self._is_smooth = not any(self._counts) and (
            not self._known or mehler.converges(self._default_unit.g)
        )

    def __call__(self, **values: Any) -> Kernel:
        if self._known and not self.parameters:
            return self._tabulated_once()
        rule = PanelRule(min(self._level, _LAST_TRACED_LEVEL), _which_rule())
        unit = self._unit(values)
        _, slope, bend, nonlinear = moments(jnp, unit, rule)
        series = cache(lambda: tabulate(jnp, unit, rule, _terms(max(rule.level, 1))))
        return self._kernel(slope, bend, nonlinear, series, values)

    def _kernel(
        self,
        slope: Any,
        bend: Any,
        nonlinear: Any,
        series: Callable[[], Any],
        values: dict[str, Any],
    ) -> Kernel:
        # The table is made when it is first read, which the aggregated model never does.
        functions = lambda c: remainder(series(), c), lambda gap: fall(series(), gap)
        products = partial(self._product, values), partial(self._slopes, values)
        smooth = self.scalar(values) if self._is_smooth else None
        return Kernel(slope**2, bend**2, nonlinear, *functions, *products, smooth)

    def scalar(self, values: dict[str, Any]) -> Callable[[Array], Array]:
        """The function of x alone, at these values of its controls."""
        named = {self._own_names[name]: value for name, value in values.items()}
        return lambda x: self._apply(x, named).astype(float)

    def _apply(self, x: Array, named: dict[str, Any]) -> Array:
        with _tabulating(self._token):
            return jnp.asarray(self.function(x, **named))

    def _unit(self, values: dict[str, Any]) -> Unit:
        g = self.scalar(values)
        return Unit(
            lambda x: jax.vmap(g)(x.ravel()).reshape(x.shape), kinks.locate(g, self._counts)
        )

    @cached_property
    def _default_unit(self) -> Unit:
        """The function at its defaults, on NumPy arrays."""
        g = self.scalar(self.parameters)
        places = _on_numpy(lambda: kinks.locate(g, self._counts))() if any(self._counts) else []
        places = np.unique([round(x, 15) for x in places if abs(x) <= kinks.REACH])
        return Unit(_in_blocks(_on_numpy(jax.vmap(g), np.zeros(_BLOCK))), places)

    def _check_trace(self) -> bool:
        try:
            traced = jax.make_jaxpr(self._apply)(
                _NUMBER, dict.fromkeys(self._own_names.values(), _NUMBER)
            )
        except (TypeError, IndexError) as error:
            raise TypeError(
                f"activation = {self.function!r} must be a JAX function of one number, written "
                "with jax.numpy, and with jnp.where in place of `if`. Its further arguments are "
                "traced too: fix one that cannot be, as in lambda x: g(x, n=3)."
            ) from error
        (out,) = traced.out_avals
        if out.shape or out.dtype.kind == "c":  # pyright: ignore[reportAttributeAccessIssue]
            raise TypeError(
                f"activation = {self.function!r} must return one real number, not {out}."
            )
        return any(isinstance(constant, Tracer) for constant in traced.consts)

    def _count_kinks(self) -> list[int]:
        crossings = lambda values: kinks.crossings(self.scalar(values))
        if not self._known:
            return [2] * len(jax.eval_shape(crossings, dict.fromkeys(self.parameters, _NUMBER)))
        counts = _on_numpy(lambda: crossings(self.parameters))().sum(axis=1)
        # Other values of the parameters may bring a kink into range.
        return np.maximum(counts, bool(self.parameters)).tolist()

    def _first_level(self) -> int:
        """The first level that resolves the function at its defaults, which it also checks."""
        if not self._known:
            return 1
        with np.errstate(invalid="ignore", over="ignore"):
            mean, slope, _, nonlinear = moments(np, self._default_unit, PanelRule(0))
        variance = slope**2 + nonlinear
        if not np.isfinite(variance):
            raise ValueError(
                f"activation = {self.function!r} must be finite for all x within ±{kinks.REACH:g}."
            )
        if variance <= 1e-24 * mean**2:
            if self.parameters:  # it may be constant at its defaults only
                return 1
            raise ValueError(
                f"activation = {self.function!r} is constant, so there is nothing to learn: "
                "give a function that depends on x."
            )
        for level in range(_LAST_LEVEL):
            # The moments' own panels are two levels finer.
            pair = [
                moments(np, self._default_unit, PanelRule(level - 2, other)) for other in (0, 1)
            ]
            if abs(pair[0][3] - pair[1][3]) <= ACCURACY * variance:
                return level
        return _LAST_LEVEL

    @cached_property
    def _moments(self) -> np.ndarray:
        """Under the rule and under the one that it is compared with."""
        return np.array(
            [moments(np, self._default_unit, PanelRule(_LAST_LEVEL, n)) for n in (0, 1)]
        )

    @cached_property
    def _tables(self) -> np.ndarray:
        """Likewise, at the first level where the two agree."""
        variance = self._moments[0, 1] ** 2 + self._moments[0, 3]
        level = self._level
        while True:
            rules = PanelRule(level, 0), PanelRule(level, 1)
            pair = np.array([tabulate(np, self._default_unit, r, _terms(level)) for r in rules])
            if np.abs(pair[0] - pair[1]).max() <= ACCURACY * variance or level == _LAST_LEVEL:
                # Terms at the level of rounding would only add noise to the derivatives.
                needed = np.flatnonzero(np.abs(pair).max(axis=0) > 2e-16 * variance)
                return pair[:, : needed.max(initial=0) + 1]
            level += 1

    def _tabulated_once(self) -> Kernel:
        variance = self._moments[0, 1] ** 2 + self._moments[0, 3]
        _, slope, bend, nonlinear = _one_of(self._moments, np.sqrt(variance))
        return self._kernel(slope, bend, nonlinear, lambda: _one_of(self._tables, variance), {})

    def _product(self, values: dict[str, Any], a: Array, b: Array, c: Any) -> Array:
        unit, rule = self._unit(values), PanelRule(min(self._level + 1, _LAST_LEVEL), _which_rule())
        return correlation(jnp, unit.scaled(a), unit.scaled(b), c, rule)

    def _slopes(self, values: dict[str, Any], a: Array, b: Array, c: Array) -> tuple[Array, Array]:
        if self._known and _jumps(self._default_unit):
            raise ValueError(
                f"activation = {self.function!r} has a jump, which gradient descent cannot feel: "
                "give a continuous function."
            )
        unit, rule = self._unit(values), PanelRule(self._level, _which_rule())
        slope = unit._replace(g=lambda x: jax.jvp(unit.g, (x,), (jnp.ones_like(x),))[1])
        both = correlation(jnp, slope.scaled(a), slope.scaled(b), c, rule)
        # Stein's lemma gives the second, also where g″ holds a delta function.
        moment = unit._replace(g=lambda x: x * slope.g(x))
        stein = correlation(jnp, moment.scaled(a), unit.scaled(b), c, rule)
        return jnp.where(_jumps(unit), jnp.nan, both), (stein - a * b * c * both) / a**2


def _jumps(unit: Unit) -> Any:
    """Whether the function has a jump at one of its kinks."""
    if not len(unit.kinks):
        return False
    rise = abs(unit.g(unit.kinks + 1e-12) - unit.g(unit.kinks - 1e-12))
    return ((rise > 1e-7) & (abs(unit.kinks) <= kinks.REACH)).any()


def _terms(level: int) -> int:
    return 40 + 24 * level


def _which_rule() -> Any:
    """1 while the solver compares with the second rule, which this makes it do, and else 0."""
    is_second = declare_average().probe > 0
    return is_second.astype(float) if is_traced(is_second) else float(is_second)


def _one_of(pair: np.ndarray, scale: float) -> Any:
    """The first of two results. If they differ, the solver is made to compare them."""
    if np.abs(pair[0] - pair[1]).max() <= ACCURACY * scale:
        return pair[0]
    return jnp.where(_which_rule(), pair[1], pair[0])


def _on_numpy(function: Callable[..., Any], *examples: Any) -> Callable[..., np.ndarray]:
    """`function`, compiled ahead so that it gives numbers even while its caller is traced."""
    compiled = jax.jit(function).lower(*examples).compile()
    return lambda *arrays: np.asarray(compiled(*arrays))


def _in_blocks(g: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """g of an array of any shape, from g of `_BLOCK` numbers."""

    def mapped(x: np.ndarray) -> np.ndarray:
        blocks = np.resize(x, (-(-x.size // _BLOCK), _BLOCK))
        return np.concatenate([g(block) for block in blocks])[: x.size].reshape(x.shape)

    return mapped


def of_one_number(function: Callable[..., Any]) -> Callable[[Array], Any]:
    """`function` with each of its parameters moving with x, for a `snapshot` of it."""
    names = [*_parameters(function)]
    return lambda x: function(x, **{name: x + i for i, name in enumerate(names)})


def _parameters(function: Callable[..., Any]) -> dict[str, Any]:
    """The arguments after the first that hold a number, with their defaults."""
    try:
        further = list(inspect.signature(function).parameters.values())[1:]
    except ValueError:
        return {}
    by_keyword = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    defaults: dict[str, Any] = {p.name: p.default for p in further if p.kind in by_keyword}
    numbers = {n: float(v) for n, v in defaults.items() if _is_number(v) and not is_traced(v)}
    required = {n: v for n, v in defaults.items() if v is inspect.Parameter.empty}
    return required | numbers


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | Array):
        return value.shape == () and value.dtype.kind in "fiu"
    return isinstance(value, Real) and not isinstance(value, bool)
