"""Each rule against dense samples of the complex disc, at seeded random centres and radii."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

import statmech_jax as sm
from statmech_jax._jax.programs import label, trace_program
from statmech_jax.bounds.balls import Ball
from statmech_jax.bounds.interpreter import bound
from statmech_jax.bounds.rules import RULES
from statmech_jax.gaussian.laws.continuous import _log1p_square

DISCS = 400
RAYS = np.exp(1j * np.linspace(0, np.pi, 25))[:, None] * np.linspace(0, 1, 60)
THREE, MATRIX = np.array([0.5, -1.0, 2.0]), np.array([[1.0, 2, 0.5], [0.3, 1, 1]])


def log(values):
    """The logarithm that is continuous along each ray from the centre."""
    return np.log(abs(values)) + 1j * np.unwrap(np.angle(values))


def piece(condition, yes, no):
    """The formula that holds at the centre."""
    return np.where(condition[..., :1], yes, no)


def rows(z):
    return np.multiply.outer(THREE, z)


def same(name):
    return getattr(jnp, name), getattr(np, name)


def formula(function):
    return lambda x: function(jnp, x), lambda z: function(np, z)


# Each function in JAX, and its continuation.
CASES = {
    **{n: same(n) for n in ("exp", "exp2", "expm1", "sinh", "cosh", "tanh", "sin", "cos", "tan")},
    **{n: same(n) for n in ("arctan", "arcsin", "arccos", "arcsinh", "arctanh", "arccosh")},
    **{n: same(n) for n in ("sqrt", "log", "log1p", "square")},
    "cbrt": (
        jnp.cbrt,
        lambda z: (z * np.sign(z[..., :1].real)) ** (1 / 3) * np.sign(z[..., :1].real),
    ),
    "rsqrt": (lax.rsqrt, lambda z: z**-0.5),
    "erf": (lax.erf, special.erf),
    "erfc": (lax.erfc, special.erfc),
    "logistic": (lax.logistic, lambda z: 1 / (1 + np.exp(-z))),
    "logaddexp": (lambda x: jnp.logaddexp(x, -x / 2), lambda z: log(np.exp(z) + np.exp(-z / 2))),
    "hypot": (lambda x: jnp.hypot(x, 0.5), lambda z: np.exp(log(z * z + 0.25) / 2)),
    "tail": (sm.special.tail, lambda z: special.ndtr(-z)),
    "log_tail": (sm.special.log_tail, lambda z: log(special.ndtr(-z))),
    "log_ndtr": (jax.scipy.special.log_ndtr, lambda z: log(special.ndtr(z))),
    "erfcx": (sm.special.erfcx, special.erfcx),
    "log2cosh": (sm.special.log2cosh, lambda z: log(2 * np.cosh(z))),
    "log1p of a square": (_log1p_square, lambda z: log(1 + z * z)),
    "log of cosh": (lambda x: jnp.log(jnp.cosh(x)), lambda z: log(np.cosh(z))),
    "log of erfc": (lambda x: jnp.log(lax.erfc(x)), lambda z: log(special.erfc(z))),
    "mixture": (
        lambda x: jnp.log(MATRIX[0] @ jnp.exp(-THREE * x * x)),
        lambda z: log(np.tensordot(MATRIX[0], np.exp(-rows(z * z)), 1)),
    ),
    "powers": formula(lambda xp, x: x**3 - x**-2 + x**0 + x**2.0),
    "real power": formula(lambda xp, x: x**-1.7),
    "power of a number": formula(lambda xp, x: 3.0**x),
    "power of itself": formula(lambda xp, x: x**x),
    "quotient": formula(lambda xp, x: -xp.sinh(x) / (xp.exp(x) - xp.exp(-x / 3) * 0.1)),
    "product": (
        lambda x: jnp.prod(jnp.exp(THREE * x) + x),
        lambda z: np.prod(np.exp(rows(z)) + z, 0),
    ),
    "sums": (
        lambda x: jnp.cumsum(THREE * x)[1] + jnp.ones(3).at[0].add(x * x).sum(),
        lambda z: -z / 2 + 3 + z * z,
    ),
    "slope": (jax.grad(lambda x: x * jnp.exp(x)), lambda z: (1 + z) * np.exp(z)),
    "complex": (
        lambda x: jnp.exp(1j * x).real + (1 / lax.complex(x, 1.0)).conj().imag * 2,
        lambda z: np.cos(z) + 2 / (1 + z * z),
    ),
    "abs": (lambda x: jnp.exp(abs(x)), lambda z: np.exp(piece(z.real > 0, z, -z))),
    "max": (lambda x: jnp.maximum(x * x, x), lambda z: piece((z * z).real > z.real, z * z, z)),
    "min": (lambda x: jnp.minimum(3 * x, x), lambda z: piece(z.real < 0, 3 * z, z)),
    "clamp": (
        lambda x: lax.clamp(-1.0, 2 * x, 1.0),
        lambda z: piece(abs(z) < 0.5, 2 * z, np.sign(z.real[..., :1])),
    ),
    "rem": (lambda x: lax.rem(x, 0.7), lambda z: z - 0.7 * np.trunc(z.real[..., :1] / 0.7)),
    "extrema": (
        lambda x: (THREE * x).max() - (THREE * x).min(),
        lambda z: piece(z.real > 0, 3 * z, -3 * z),
    ),
    "cond": (
        lambda x: lax.cond(x > 0, jnp.sin, jnp.exp, x),
        lambda z: piece(z.real > 0, np.sin(z), np.exp(z)),
    ),
    "scan": (
        lambda x: lax.scan(lambda s, a: (jnp.sin(s) + a * x, s), 0.0, abs(THREE))[1].sum(),
        lambda z: z / 2 + np.sin(z / 2) + z,
    ),
}


def bounds_of(function, centres, radii):
    program = trace_program(function, 0.0)[0]

    def one(centre, radius):
        (ball,) = bound(program, [Ball(centre, radius)])
        return ball.radius, *ball.logarithm

    return [np.asarray(a)[:, None, None] for a in jax.jit(jax.vmap(one))(centres, radii)]


@pytest.mark.parametrize("name", CASES)
def test_a_ball_holds_every_value_on_its_disc(name):
    ours, continued = CASES[name]
    random = np.random.default_rng(sum(name.encode()))
    centres = random.choice([-1, 1], DISCS) * 10 ** random.uniform(-1.5, 1.1, DISCS)
    radii = 10 ** random.uniform(-2.5, 0.8, DISCS)
    radius, log_centre, log_radius, log_most = bounds_of(ours, centres, radii)
    with np.errstate(all="ignore"):
        values = continued(centres[:, None, None] + radii[:, None, None] * RAYS)
        logs, slack = log(values), 1e-13 * (1 + abs(values))
        # A function of a real argument has no value outside its domain.
        is_real = np.isfinite(jax.vmap(ours)(centres))[:, None, None]
        is_sized = is_real & (abs(values) > 1e-9).all(-1, keepdims=True)
        assert not (is_real & (abs(values - values[..., :1]) > radius + slack)).any()
        assert not (is_sized & (abs(logs - logs[..., :1]) > log_radius + 1e-5)).any()
        assert not (is_sized & (logs.real > log_most + 1e-5)).any()
        assert not (is_sized & (abs(logs.real[..., :1] - log_centre) > 1e-5)).any()
        # And it is of use: on small discs, it is not far above the truth.
        truth = abs(values - values[..., :1]).max((1, 2), keepdims=True)
        is_small = (is_real & (radii < 0.02)[:, None, None])[:, 0, 0]
        assert np.median((radius / (truth + 1e-14))[is_small]) < 8


def test_every_rule_has_a_case():
    programs = (trace_program(function, 0.0)[0] for function, _ in CASES.values())
    met = {label(eqn) for program in programs for eqn in program.walk()}
    in_other_versions = {"_logaddexp", "_log_ndtr", "log_ndtr", "hypot"}
    assert set(RULES) - met <= in_other_versions


@pytest.mark.parametrize(
    "function",
    [
        jax.scipy.special.gammaln,
        lambda x: lax.while_loop(lambda s: s < 10, lambda s: 2 * s, x),
        lambda x: jnp.array(THREE)[lax.while_loop(lambda i: i < x, lambda i: i + 1, 0)],
        lambda x: 1 / (x - 1.05),
        lambda x: jnp.tanh(100 * (x - 1.05)),
    ],
    ids=["no rule", "while", "index from a while", "pole", "complex pole"],
)
def test_what_it_cannot_prove_has_no_bound(function):
    assert not bounds_of(function, np.ones(1), np.full(1, 0.1))[0] < np.inf
