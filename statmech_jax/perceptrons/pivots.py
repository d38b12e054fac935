"""The two nested averages of one-step replica symmetry breaking, by conditioning on one field.

The inner one is ψ(z) = E_y exp(-w cost(√q0 z + √(1 - q0) y)/2). Given the field of the pivot, the
unit at which the cheapest move changes, the other units are independent. So ψ is one integral over
products, and on a grid of z it is a product of two matrices, one for each half of the units.
"""

import itertools
import math
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import erfc

from statmech_jax.perceptrons.quadrature import panels

_REACH = 6.0  # of every Gaussian variable
_NODES = {1: 241, 2: 49, 3: 37, 4: 19, 5: 17}  # of the outer trapezoid rule, by K
_PANEL = 16
_ROOT2 = math.sqrt(2)


class Outer(NamedTuple):
    """A trapezoid rule for z. A half is a list of sorted tuples of nodes, with their weights.

    The index one past the last node stands for a unit that is not there.
    """

    z: Any
    left: Any
    left_weights: Any
    right: Any
    right_weights: Any


def trapezoid(count: int, probe: int) -> tuple[np.ndarray, np.ndarray]:
    """The outer rule on one axis. The comparison rule lies between its nodes."""
    z = np.linspace(-_REACH, _REACH, count) + probe * _REACH / (count - 1)
    weights = np.exp(-z * z / 2)
    return z, weights / weights.sum()


@cache
def _outer_rules(sizes: tuple[int, ...]) -> Outer:
    """The rules for each K of `sizes` and each probe, padded to one shape."""
    absent, widths = max(_NODES[K] for K in sizes), (max(sizes) // 2, (max(sizes) + 1) // 2)

    def half(z: np.ndarray, weights: np.ndarray, units: int, width: int, probe: int) -> Any:
        tuples = np.array(
            list(itertools.combinations_with_replacement(range(len(z)), units)), np.int32
        )
        tuples = tuples[np.sum(z[tuples] ** 2, axis=1) < _REACH**2 - probe]
        repeats = np.tril(tuples[:, :, None] == tuples[:, None]).sum(axis=2).prod(axis=1)
        weight = weights[tuples].prod(axis=1) / repeats
        padded = np.pad(tuples, ((0, 0), (0, width - units)), constant_values=absent)
        return padded, weight / weight.sum()

    def rule(K: int, probe: int) -> tuple[Any, ...]:
        z, weights = trapezoid(_NODES[K], probe)
        left, right = (
            half(z, weights, K // 2, widths[0], probe),
            half(z, weights, K - K // 2, widths[1], probe),
        )
        return np.pad(z, (0, absent - len(z))), *left, *right

    def stacked(parts: tuple[np.ndarray, ...]) -> np.ndarray:
        whole = np.zeros((len(parts), max(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
        for rows, part in zip(whole, parts, strict=True):
            rows[: len(part)] = part
            rows[len(part) :] = part[0] if part.ndim > 1 else 0
        return whole

    return Outer(*map(stacked, zip(*(rule(K, p) for K in sizes for p in (0, 1)), strict=True)))


def outer_rule(sizes: tuple[int, ...], which: Any, probe: Any) -> Outer:
    """The rule for K = sizes[which], where `which` may be traced."""
    row = 2 * which + jnp.minimum(probe, 1)
    return Outer(*(jnp.asarray(table)[row] for table in _outer_rules(sizes)))


class Field(NamedTuple):
    """A unit's field in the clusters at each node z. Its methods take points along a first axis."""

    mean: Array
    variance: Array
    w: Array

    @property
    def width(self) -> Array:
        """The standard deviation of a field that is pulled to 0 with the weight exp(-wt²/2)."""
        return jnp.sqrt(self.variance / (1 + self.w * self.variance))

    def above(self, t: Array, sign: Any = 1.0) -> Array:
        """The probability that the field exceeds t or, with sign = -1, lies below it."""
        return erfc(sign * (t - self.mean) / jnp.sqrt(2 * self.variance)) / 2

    def density(self, t: Array, pulled: Array) -> Array:
        """The density at t, times the weight of a move by `pulled`."""
        exponent = (t - self.mean) ** 2 / self.variance + self.w * pulled**2
        return jnp.exp(-exponent / 2) / jnp.sqrt(2 * math.pi * self.variance)

    def raised(self, depth: Array) -> Array:
        """The weight of the fields between -depth and 0, which pay for their move to 0."""
        stiff = 1 + self.w * self.variance
        tails = erfc((self.mean / stiff + jnp.pad(depth, ((1, 0), (0, 0)))) / (_ROOT2 * self.width))
        scale = jnp.exp(-self.w * self.mean**2 / (2 * stiff)) / (2 * jnp.sqrt(stiff))
        return scale * abs(tails[:1] - tails[1:])


class Terms(NamedTuple):
    """ψ as a sum over terms, along each first axis, of products over the units.

    Attributes:
        plus: The factor of a unit that ends positive, at each z.
        minus: That of one that ends negative.
        pivot: That of the pivot.
        kind: 0 if the term has no pivot; else 1 if it ends positive, and 2 if negative.
        weight: The term's coefficient for each final count of negative units.
    """

    plus: Array
    minus: Array
    pivot: Array
    kind: np.ndarray
    weight: Array


def _furthest(field: Field, probe: Any) -> Array:
    """The longest move that counts. The comparison rule stops earlier, to show that error too."""
    return jnp.where(probe == 0, 8.0, 7.5) * stop_gradient(field.width)


def _columns(probe: Any, *edges: Any) -> tuple[Array, Array]:
    """Nodes and weights between the edges, as columns."""
    t, dt = panels(jnp.stack(edges), _PANEL, probe)
    return t[:, None], dt[:, None]


def machine_terms(field: Field, roles: Array, probe: Any) -> Terms:
    """The terms of a decoder without wide gaps.

    Args:
        field: The fields.
        roles: For each count n, whether: it is accepted; n + 1 and n - 1 are lone gaps; it is the
            greatest accepted count, and the least.
        probe: Which rule.
    """
    u, du = _columns(probe, 0.0, _furthest(field, probe))
    both = field._replace(mean=jnp.concatenate([field.mean, -field.mean], axis=1))
    ends = both.above(jnp.pad(u, ((1, 0), (0, 0))))
    rows = jnp.concatenate([ends, ends[:1] + both.raised(u), both.density(u, u) * du])
    # Rows of the first half of the columns are for positive fields, and of the second for negative.
    table, n = jnp.concatenate(jnp.split(rows, 2, axis=1)), len(u)
    outside, crossing, pivot, negative = (
        1 + np.arange(n),
        1 + n + np.arange(n),
        1 + 2 * n + np.arange(n),
        len(rows),
    )
    return Terms(
        # Across a lone gap the pivot is the least |t|. From an end, all nearer to 0 move too.
        table[np.r_[0, outside, outside, crossing, outside]],
        table[np.r_[0, outside, outside, outside, crossing] + negative],
        table[np.r_[0, pivot + negative, pivot, pivot + negative, pivot]],
        np.r_[0, np.repeat([1, 2, 1, 2], n)],
        roles[np.r_[0, np.repeat([1, 2, 3, 4], n)]],
    )


def family_terms(field: Field, x: Array, mu: Array, weights: Array, probe: Any) -> Terms:
    """The terms of the cost with μ_K alone, whose states have `weights`. See `family`."""
    s = jnp.where(mu < 0, -1.0, 1.0)
    offset = 4 * x * (s * mu - 1)
    side = jnp.where(offset < 0, -1.0, 1.0)
    r = jnp.minimum(2 * jnp.sqrt(x), _REACH)
    b = side * jnp.sqrt(side * offset + 1e-12)  # which keeps the slope at |μ| = 1 from blowing up
    b = jnp.where(abs(b) > _REACH, side * _REACH, b)
    below, width = jnp.where(b < 0, b, 0.0), stop_gradient(field.width)
    bend = jnp.maximum((below - r) / 2, below - 5 * width)
    t, dt = _columns(
        probe, -r, bend, below, below + jnp.minimum(b - below, _furthest(field, probe))
    )
    t, dt = jnp.concatenate([jnp.stack([-r, b])[:, None], t]), jnp.pad(dt, ((2, 0), (0, 0)))
    rho = jnp.sqrt(2 * r * r + t * abs(t))
    plus = field.above(jnp.where(t < 0, 0.0, t)) + field.raised(jnp.where(t < 0, -t, 0.0))
    minus = field.above(-rho, -1.0)
    lowered = field.density(t, jnp.maximum(t, 0)) * dt
    raised = (field.density(-rho, rho) * abs(t) / rho * dt)[2:]
    wrong = (np.arange(len(weights)) % 2 == 0) == (s > 0)
    kinds = np.r_[0, 0, np.repeat([2, 1], len(raised))]
    return Terms(
        jnp.concatenate([plus, plus[2:]]),
        jnp.concatenate([minus, minus[2:]]),
        jnp.concatenate([lowered, raised]),
        kinds,
        jnp.where(wrong[None] == (np.arange(len(kinds)) == 1)[:, None], weights[None], 0.0),
    )


def _products(terms: Terms, tuples: Array) -> tuple[np.ndarray, Array]:
    """Products over a half's units, by term, counts of pivots and negatives, and tuple."""
    nodes, factors = terms.plus.shape[1], jnp.stack(terms[:3])
    products: dict[tuple[int, int], Any] = {(0, 0): jnp.ones((len(terms.kind), len(tuples)))}
    for unit in tuples.T:
        # A product with a matrix of ones and zeros has a far faster transpose than a gather.
        plus, minus, pivot = factors @ (
            np.arange(nodes, dtype=np.int32)[:, None] == unit[None]
        ).astype(float)
        moves = {(0, 0): jnp.where(unit[None] == nodes, 1.0, plus), (0, 1): minus, (1, 0): pivot}
        before, products = products, {}
        for ((e, n), product), ((de, dn), factor) in itertools.product(
            before.items(), moves.items()
        ):
            if e + de <= 1:
                products[e + de, n + dn] = products.get((e + de, n + dn), 0) + product * factor
    return np.array(list(products)), jnp.stack(list(products.values()), axis=1)


def averages(terms: Terms, outer: Outer, observables: Any) -> tuple[Array, Array]:
    """-E ln ψ, and the means of `observables`, which have a value for each final count."""
    (lefts, left), (rights, right) = _products(terms, outer.left), _products(terms, outer.right)
    pivots, negatives = np.moveaxis(lefts[:, None] + rights, -1, 0)
    kind = terms.kind[:, None, None]
    counted = pivots == (kind > 0)
    final = (negatives + (kind == 2)) * counted
    coupling = terms.weight[np.arange(len(kind))[:, None, None], final] * counted.astype(float)

    def summed(coupling: Array) -> Array:
        return jnp.einsum("rja,rjb->ab", jnp.einsum("rij,ria->rja", coupling, left), right)

    mean = lambda values: outer.left_weights @ values @ outer.right_weights
    psi = summed(coupling) + 1e-300
    means = jax.vmap(lambda o: mean(summed(coupling * o[final]) / psi))(jnp.asarray(observables))
    return -mean(jnp.log(psi)), means
