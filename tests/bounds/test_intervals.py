"""Each interval rule against dense samples, on seeded random intervals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import statmech_jax as sm
from statmech_jax._jax.programs import label, trace_program
from statmech_jax.bounds.intervals import RULES, Interval, NoRule, enclose
from statmech_jax.bounds.rules import MOVES
from statmech_jax.core.refinement import AVERAGE

THREE, MATRIX = np.array([0.5, -1.0, 2.0]), np.array([[1.0, -2, 0.5], [0.3, 0, 1]])
UNARY = "exp exp2 expm1 sinh cosh tanh sin cos arctan arcsin arccos arcsinh arctanh arccosh sqrt "
UNARY += "log log1p square cbrt abs floor ceil round sign negative"
SPECIAL = ("tail", "log_tail", "erfcx", "log2cosh", "xlogx")
CASES = {
    **{name: getattr(jnp, name) for name in UNARY.split()},
    **{name: getattr(lax, name) for name in ("rsqrt", "erf", "erfc", "logistic")},
    **{name: getattr(sm.special, name) for name in SPECIAL},
    **{f"slope of {name}": jax.grad(getattr(sm.special, name)) for name in SPECIAL},
    **{f"power {y}": lambda x, y=y: x**y for y in (0, 2, 3, -1, -2, 2.0, -3.0, -1.7, 0.5)},
    "log_ndtr": jax.scipy.special.log_ndtr,
    "slope of erf": jax.grad(lax.erf),
    "logaddexp": lambda x: jnp.logaddexp(x, -x / 2),
    "hypot": lambda x: jnp.hypot(x, x - 1),
    "power of itself": lambda x: x**x,
    "quotient": lambda x: (x - 1) / (x * x - x) + 1 / abs(x),
    "products": lambda x: (MATRIX @ jnp.sin(THREE * x)) @ (x - THREE[:2]) + (x + THREE) @ THREE,
    "norm": lambda x: (y := x - THREE) @ y,
    "sums": lambda x: jnp.cumsum(THREE * x).max() + (THREE * x).sum() - (x * THREE).min(),
    "choices": lambda x: lax.clamp(-1.0, x, 2.0) + jnp.maximum(x, 1 - x) - jnp.minimum(x, 0.3),
    "conditions": lambda x: jnp.where((x > 1) & ~(x >= 3) | (x < -1) & (x != -2), x, x <= 0.5),
    "any": lambda x: (x > THREE).any() * 1.0 - (x > THREE).all() + (jnp.floor(x) == 1),
    "logsumexp": lambda x: jax.nn.logsumexp(THREE * x),
    "gradient": jax.grad(lambda x: jnp.tanh(x * THREE)[np.array([0, 0, 2])].sum() * x),
    "loop": lambda x: jnp.polyval(THREE, x) + lax.map(lambda c: jnp.cos(c * x), THREE).sum(),
    "remainder": lambda x: x % 0.7 + lax.rem(x, -1.3),
    "overflow": lambda x: jnp.log(jnp.cosh(300 * x)) * jnp.exp(-x * x),
}


def enclosure(function, low, high):
    program = trace_program(function, 0.0)[0]
    return jax.jit(jax.vmap(lambda *ends: Interval.of(enclose(program, [Interval(*ends)])[0])))(
        low, high
    )


@pytest.mark.parametrize("name", CASES)
def test_an_interval_holds_every_value(name):
    random = np.random.default_rng(0)
    low = random.normal(size=400) * 10 ** random.uniform(-1, 1, 400)
    high = low + 10 ** random.uniform(-6, 1, 400)
    x = np.linspace(low, high, 200)
    values = np.asarray(jax.jit(jax.vmap(jax.vmap(CASES[name])))(x))
    found, is_finite = enclosure(CASES[name], low, high), np.isfinite(values)
    slack = 1e-13 * abs(np.where(is_finite, values, 0))
    assert ((found.low <= values + slack) & (values - slack <= found.high))[is_finite].all()
    is_narrow = is_finite.all(0) & (high - low < 1e-5)
    widths = (found.high - found.low)[is_narrow] / (1 + abs(values[0, is_narrow]))
    assert np.median(widths) < 1e-2


def test_every_rule_has_a_case():
    met = {label(eqn) for case in CASES.values() for eqn in trace_program(case, 0.0)[0].walk()}
    either_name = {"logaddexp", "_logaddexp", "log_ndtr", "_log_ndtr", "hypot"}
    either_name |= {"exp_neg_sq", "one_minus_square", "polynomial"}  # which JAX has from 0.12 on
    assert set(RULES) - met - set(MOVES) - either_name == {AVERAGE}  # which is no bound


def test_what_cancels_or_overflows_leaves_no_false_certainty():
    cancelled = enclosure(lambda x: (x + 1e20) - 1e20, np.ones(1), np.ones(1))
    overflowed = enclosure(lambda x: -jnp.log(jnp.cosh(x)), np.array([1e3]), np.array([1e3]))
    underflowed = enclosure(lambda x: jnp.log(jnp.exp(-x)), np.array([1e3]), np.array([1e3]))
    assert cancelled.low <= 1 <= cancelled.high
    assert overflowed.low <= -999 <= overflowed.high and underflowed.low <= -1e3 <= underflowed.high


@pytest.mark.parametrize(
    "function", [lax.lgamma, lambda x: jnp.asarray(THREE)[x.astype(int)], lambda x: (1j * x).imag]
)
def test_an_unknown_operation_has_no_bound(function):
    with pytest.raises(NoRule):
        enclosure(function, np.ones(1), np.ones(1) + 1)
