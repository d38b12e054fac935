"""A function whose values are shared gives what JAX gives for the function as written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special
from numpy.testing import assert_allclose, assert_array_equal

from statmech_jax._jax.sharing import shared

pytestmark = pytest.mark.optimized
ODD = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-300, -1e300, 1.0]
X, Y = (np.concatenate([ODD, v]) for v in np.random.default_rng(0).normal(size=(2, 16)))
Y = np.roll(Y, 3)
MATRIX = np.arange(6.0).reshape(2, 3) - 2


def at_once(function, *arguments):
    return shared(function, *arguments)(*arguments)


def elementwise(x, y):
    """Many primitives, with some arithmetic around them."""
    z = x / 3 + y
    unary = [jnp.abs, jnp.ceil, jnp.floor, jnp.exp, jnp.log, jnp.log1p, jnp.negative, jnp.sign]
    unary += [jnp.sqrt, lax.rsqrt, jnp.square, jnp.isfinite, jnp.round, jnp.cbrt, jnp.exp2]
    unary += [jnp.sin, jnp.cos, jnp.tan, jnp.sinh, jnp.cosh, jnp.tanh, jnp.expm1, lax.logistic]
    unary += [jnp.asin, jnp.acos, jnp.atan, jnp.asinh, jnp.acosh, jnp.atanh, special.erf]
    unary += [special.erfc, special.erfinv, special.gammaln, special.digamma, special.i0e]
    unary += [special.i1e, lambda x: lax.polygamma(1.0, x), lambda x: x**7, lambda x: x**-2]
    unary += [lambda x: lax.clamp(-0.5, x, 0.5), jax.grad(lambda x: x * jnp.sin(x))]
    binary = [jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, jnp.minimum]
    binary += [jnp.equal, jnp.not_equal, jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal]
    binary += [jnp.atan2, jnp.power, lax.rem, lambda x, y: y / jnp.sqrt(x)]
    logic = [(x > 0) & (y > 0), (x > 0) | ~(y > 0), (x > 0) ^ (y > 0), jnp.where(x > y, x, z)]
    counts = (x > 0).astype(jnp.int32) * 3 - (y > 0), jnp.clip(y, -2, 2).astype(jnp.float32) / 4
    return [f(x) for f in unary] + [f(x, y) for f in binary] + logic + list(counts)


def test_every_elementwise_primitive_keeps_its_values_at_zeros_infinities_and_nan():
    function = jax.vmap(elementwise)
    together = jax.jit(lambda x, y: at_once(function, x, y))
    for got, expected in zip(together(X, Y), jax.jit(function)(X, Y), strict=True):
        assert got.dtype == expected.dtype
        assert_allclose(got, expected, rtol=1e-14)


def rearranged(v):
    table = jnp.outer(v, v[::-1] + jnp.arange(3))
    cube = table[:, None, 1:] * MATRIX.T[:, :, None]
    parts = [table.T, table[::2, 1], jnp.pad(v, (1, 2), constant_values=7.0), MATRIX @ table]
    parts += [jnp.einsum("bij,bjk->bki", cube, cube), jnp.einsum("ijk,ij->k", cube, MATRIX.T)]
    parts += [cube.sum((0, 2)), cube.max(1), cube.min(), table.prod(0), (cube > 0).any(2)]
    parts += [(cube > -9).all(0), jnp.concatenate([table, MATRIX]), jnp.stack([v, -v], 1)]
    parts += [*jnp.split(table, [1], 1), *jnp.unstack(cube, axis=1), cube.reshape(4, 3)]
    return [*parts, lax.reshape(table, (9,), (1, 0)), jnp.array(v, copy=True)]


def test_small_arrays_are_rearranged_summed_and_multiplied_as_in_jax():
    v, function = np.random.default_rng(1).normal(size=(3, 8)), jax.vmap(rearranged, -1, -1)
    together = jax.jit(lambda v: at_once(function, v))
    for got, expected in zip(together(v), jax.jit(function)(v), strict=True):
        assert got.shape == expected.shape
        assert_allclose(got, expected, rtol=1e-12, atol=1e-13)


def tangle(rows, rounds):
    for _ in range(rounds):
        rows = [a * b / 4 + 0.3 for a, b in zip(rows, rows[1:] + rows[:1], strict=True)]
    return rows


@pytest.mark.parametrize(("width", "rounds"), [(5, 150), (200, 2)])
def test_a_long_or_wide_program_keeps_its_values(width, rounds):
    rows = list(np.random.default_rng(2).random((width, 8)))
    together = jax.jit(lambda rows: at_once(lambda rows: tangle(rows, rounds), rows))
    assert_allclose(together(rows), tangle(rows, rounds), rtol=1e-14)


def test_fixed_arguments_and_closed_over_values_reach_every_lane_of_a_loop():
    def roots(a, scale):
        def newton(carry, a):
            x, steps, _ = carry
            for _ in range(4):
                x = (x + jnp.exp(a) * scale[1] / x) / 2
            return x, steps + 4, jnp.abs(x - carry[0]) > 1e-9

        start = jnp.ones((2, 8)), jnp.zeros(8, jnp.int32), jnp.ones((2, 8), bool)
        step = shared(lambda carry: newton(carry, a), start)
        return lax.while_loop(lambda c: c[0][2].any(), lambda c: (step(c[0]), c[1] + 1), (start, 0))

    a = np.linspace(-3, 3, 16).reshape(2, 8)
    (x, steps, moving), trips = jax.jit(roots)(a, np.array([0.0, 4.0]))
    assert_allclose(x, 2 * np.exp(a / 2), rtol=1e-14)
    assert_array_equal(steps, np.full(8, 4 * trips, np.int32), strict=True)
    assert_array_equal(moving, np.zeros((2, 8), bool), strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.interp(x, jnp.linspace(-3, 3, 9), jnp.arange(9.0) ** 2),
        lambda x: lax.fori_loop(0, 3, lambda _, y: jnp.cos(y), x),
        lambda x: jnp.tanh(x * jnp.linspace(0, 1, 1000)).sum(),
        lambda x: jnp.exp(1j * x).real,
        lambda x: x * jnp.dot(x > MATRIX[0], x < MATRIX[1]),
    ],
    ids=["lookup", "loop", "large", "complex", "boolean"],
)
def test_lookups_loops_and_other_types_run_as_written(function):
    together = jax.jit(lambda x: at_once(jax.vmap(function), x))
    assert_allclose(together(X[8:]), jax.jit(jax.vmap(function))(X[8:]), rtol=1e-13)
