"""The record of what one start has found."""

from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.solution import Status

SAME = 1e-7  # states that are closer in v, beyond their errors, are one unless their f differ
SAME_F = 1e-9  # relative to f


class Hold(IntEnum):
    """How a variable responds to the controls."""

    FREE = 0
    PRESSED = 1
    CRITICAL = 2


class State(NamedTuple):
    """A state, all in floats. The first four fields have the scalars along their first axis.

    Attributes:
        r: The position; a wall's, for a variable at an end.
        error: The error in v.
        end: -1 or +1 at the lower or the upper end, else 0.
        hold: A `Hold`.
        f: The free energy.
        blur: The error of f.
        status: A `Status`.
    """

    r: Array
    error: Array
    end: Array
    hold: Array
    f: Array
    blur: Array
    status: Array

    @property
    def exists(self) -> Array:
        """Whether anything was found."""
        return self.status < Status.FAILED

    def packed(self) -> Array:
        """All fields along one first axis, to be stored and fetched in one operation."""
        return jnp.concatenate([*self[:4], jnp.stack(self[4:])])

    @staticmethod
    def unpacked(rows: Any) -> "State":
        """The inverse of `packed`. NumPy arrays stay in NumPy."""
        xp: Any = np if isinstance(rows, np.ndarray) else jnp
        return State(*xp.split(rows[:-3], 4), *rows[-3:])


def nothing(r: Array) -> State:
    """No state, in the shape of the positions `r`."""
    zero, lanes = jnp.zeros_like(r), jnp.zeros(r.shape[1:])
    return State(zero + 1, zero, zero, zero, lanes + jnp.nan, lanes, lanes + Status.FAILED)


def either(condition: Array, yes: Any, no: Any) -> Any:
    """`where` over two pytrees whose leaves have the lanes last."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)
