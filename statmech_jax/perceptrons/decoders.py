"""A symmetric decoder as the counts of negative units that it accepts, and their gaps."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from statmech_jax.extend import as_integer, suggest

Accepted = NDArray[np.bool_]
"""Whether each count from 0 to K is accepted."""


def accepted(K: int, decoder: str | Iterable[int]) -> Accepted:
    """The decoder, checked."""
    n = np.arange(K + 1)
    named = {"and": n == 0, "or": n < K, "parity": n % 2 == 0, "committee": 2 * n < K}
    if isinstance(decoder, str):
        if decoder not in named:
            raise ValueError(
                f"There is no decoder {decoder!r}. {suggest(decoder, named)} Any other is a list "
                "of the accepted counts of negative units, as in [0, 1]."
            )
        return named[decoder]
    if not isinstance(decoder, Iterable):
        raise TypeError(
            f"decoder = {decoder!r} must be a name, or a list of the accepted counts of negative "
            "units, as in [0, 1]."
        )
    entries = list(decoder)
    if any(isinstance(entry, bool | np.bool_) for entry in entries):
        raise TypeError("decoder must list counts of negative units, not a truth table.")
    counts = [as_integer("A count in decoder", entry, 0, K) for entry in entries]
    if not counts:
        raise ValueError(f"decoder is empty: it must accept at least one count from 0 to K = {K}.")
    return np.isin(n, counts)


def lone_gaps(allowed: Accepted) -> Accepted:
    """The forbidden counts whose two neighbours are accepted."""
    return ~allowed & np.r_[False, allowed[:-1]] & np.r_[allowed[1:], False]


def wide_gaps(allowed: Accepted) -> list[tuple[int, int]]:
    """The pairs of accepted counts with two or more forbidden ones between them, and no other."""
    counts = np.flatnonzero(allowed)
    return [(int(counts[i]), int(counts[i + 1])) for i in np.flatnonzero(np.diff(counts) > 2)]
