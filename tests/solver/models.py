"""Models whose states a general-purpose solver gets wrong."""

import jax.numpy as jnp

import statmech_jax as sm


@sm.model(
    R=sm.Min(lambda K: -jnp.sqrt(K), lambda K: jnp.sqrt(K)),
    Q=sm.Min(lambda R: R**2, lambda K: K),
    r=sm.Min(lambda R, K: R**2 / K, lambda R, Q, K: 1 - (Q - R**2) / K),
)
def equation_17(R, Q, r, alpha, K, gamma):
    eps_g = Q / 8 - R / 4 - r / (4 * jnp.pi) + 3 / 8 - 1 / (2 * jnp.pi)
    f = alpha * K * eps_g - jnp.log(Q - R**2) / 2 - K * gamma / 2 * jnp.log(r - R**2 / K)
    return f - (K * (1 - gamma) - 1) / 2 * jnp.log(1 - r - (Q - R**2) / K), {"eps_g": eps_g}


@sm.model(gap=sm.Min(0))
def bcs(gap, g):
    return gap**2 * (1 / g - jnp.arcsinh(1 / gap) - 1 / (1 + jnp.sqrt(1 + gap**2)))


@sm.model(v=sm.Min(1 / 3))
def van_der_waals(v, T, P):
    return P * v - 3 / v - 8 * T / 3 * jnp.log(3 * v - 1)


@sm.model(m=sm.Min(), v=sm.Min(0), chi=sm.Max(0))
def ridge(m, v, chi, alpha, lam):
    return alpha * ((1 - m) ** 2 + v) / (2 * (1 + chi)) - v / (2 * chi) + lam * (m**2 + v) / 2


@sm.model(m=sm.Min(), q=sm.Max())
def two_maxima(m, q, tilt, coupling):
    return m**2 / 2 - (q**2 - 1) ** 2 + tilt * q + coupling * m * q


@sm.model(x=sm.Min(-5))
def cubic(x, a):
    return x**3 / 3 - a * x


@sm.model(x=sm.Min(0))
def half_line(x, a1=0.0, a2=0.0, a3=0.0, log=0.0, root=0.0, entropy=0.0, tail=0.0, c=0.0):
    smooth = c + a1 * x + a2 * x**2 + a3 * x**3 + tail / (1 + x)
    term = lambda weight, value: jnp.where(
        weight == 0, 0, weight * value(jnp.where(weight == 0, 1, x))
    )
    return smooth + term(log, jnp.log) + term(root, jnp.sqrt) + term(entropy, sm.special.xlogx)


@sm.model(x=sm.Min(lambda a: a, 5), y=sm.Min(0, lambda x: x**2))
def corner(x, y, a):
    return 10 * x - y


@sm.model(x=sm.Min(), y=sm.Min())
def degenerate(x, y, a=0.0, quartic=0.0, ring=0.0, valley=0.0, kink=0.0, offset=0.0):
    well = quartic * x**4 + kink * jnp.abs(x - 0.3) + ((x + offset) - offset) ** 2 * (offset != 0)
    bowl = jnp.where((ring == 0) & (valley == 0), (y - a) ** 2, 0)
    return (
        well
        - x * (offset != 0) / 3
        + bowl
        + ring * (x**2 + y**2 - 1) ** 2
        + valley * (x + 3 * y - 1) ** 2
    )


@sm.model(x=sm.Min())
def cancelling(x, a, big):
    return (x + big) ** 2 / 2 - big * x - a * x


@sm.model(m=sm.Min(-1, 1, shape=50), J=sm.Control(shape=(50, 50)), h=sm.Control(shape=50))
def network(m, J, h, T):
    entropy = sm.special.xlogx((1 + m) / 2) + sm.special.xlogx((1 - m) / 2)
    return -m @ J @ m / 2 - h @ m + T * entropy.sum(), {"field": J @ m + h}


@sm.model(m=sm.Min(-1, 1))
def blume_capel(m, T, D):
    return m**2 / 2 - T * jnp.logaddexp(0, sm.special.log2cosh(m / T) - D / T)


@sm.model(t=sm.Min())
def legendre(t, a):
    return jnp.log(sm.expect(lambda z: jnp.exp(t * z))) - a * t


@sm.model(y=sm.Min(), q=sm.Min(0, 1))
def barrier(y, q, gap):
    return jnp.log1p(-q) + gap / (1 - q) + (y - q) ** 2


@sm.model(x=sm.Min(0, start=1e13))
def ledge(x, at):
    u = x / at  # a well near u = 0.01 and a ridge, from which f falls to 1 at infinity
    return 1e-3 / u + u / (1 + u) * (1 + 9 / (1 + u))
