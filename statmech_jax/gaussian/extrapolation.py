"""The integral up to a singular end, from panels that halve toward it, by Wynn's ε algorithm.

Near the end the panels hold sums of geometric sequences, one for each power of the distance, and
the algorithm is exact for those. The panels nearest to the end are spoilt by the rounding of x, and
distant ones by higher powers. So every run of panels gives an estimate, and the best is taken among
those that agree with all nearer ones (Lepski's rule). Nothing between them can then be passed over.
"""

import jax.numpy as jnp
from jax import Array, lax

_POWERS = 5  # the most that are eliminated
_MARGIN = 4.0  # an estimate's error, over its distance from its two outer neighbours
_AGREED = 10.0  # errors, between two estimates
_FALL = 0.99  # of the integral over four rungs, from the next four: a power above -0.996


def grows(terms: Array) -> Array:
    """Whether the integral over some rungs grows without bound as more are added below."""
    return abs(terms[:4]).sum(0) > _FALL * abs(terms[4:8]).sum(0)


def to_the_end(terms: Array, errors: Array, finite_part: Array) -> tuple[Array, Array]:
    """The integral from the end to the top of a ladder, and its error. It is NaN if it diverges.

    Args:
        terms: The integral over each rung, from the lowest along the first axis; NaN above the top.
        errors: Theirs.
        finite_part: Where to give Hadamard's finite part instead. That is linear in the integrand,
            so it is right for divergent parts of a sum that converges.
    """
    rises = grows(terms)
    from_top = lambda a: jnp.where(jnp.isnan(a), a, lax.cumsum(jnp.nan_to_num(a), reverse=True))

    def limit_of(turn: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        # A pole adds the same to each rung, and that constant is the limit of the terms.
        pole = jnp.where(rises & (abs(found[0]) > _AGREED * found[1]), found[0], 0)
        return _limit(jnp.where(turn == 0, terms, from_top(terms - pole)), from_top(errors))

    limit, error = lax.fori_loop(0, 2, limit_of, (terms[0], terms[0]))
    return jnp.where((rises & ~finite_part) | jnp.isnan(terms[0]), jnp.nan, limit), error


def _limit(sequence: Array, errors: Array) -> tuple[Array, Array]:
    """The constant in a sum of geometric sequences, and its error."""
    shifted = lambda a, by: jnp.concatenate([a[by:], jnp.full_like(a[:by], jnp.nan)])
    known = lambda error: jnp.nan_to_num(error, nan=jnp.inf, posinf=jnp.inf)

    def spread(column: Array) -> Array:
        return known(
            _MARGIN * (abs(shifted(column, 1) - column) + abs(shifted(column, 2) - column))
        )

    def eliminate(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        odd, even, best, error = state
        odd = shifted(odd, 1) + 1 / (shifted(even, 1) - even)
        even = shifted(even, 1) + 1 / (shifted(odd, 1) - odd)
        own = spread(even)
        return odd, even, jnp.where(own < error, even, best), jnp.minimum(own, error)

    start = 0 * sequence, sequence, sequence, spread(sequence)
    *_, best, error = lax.fori_loop(0, _POWERS, eliminate, start)
    error = known(error + errors)
    best = jnp.where(error < jnp.inf, best, 0)
    agrees = lax.cummax(best - _AGREED * error) <= lax.cummin(best + _AGREED * error)
    chosen = jnp.where(agrees, error, jnp.inf).argmin(0, keepdims=True)
    return jnp.take_along_axis(best, chosen, 0)[0], jnp.take_along_axis(error, chosen, 0)[0]
