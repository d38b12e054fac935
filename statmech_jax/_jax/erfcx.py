"""Mend `jax.scipy.special.erfcx`, which before JAX 0.12 is 0 near x = 26.6 (jax-ml/jax#38607).

The function that it calls for real numbers is private, and is touched only in past releases, which
cannot change.
"""

from collections.abc import Callable

import jax
import numpy as np


def mend_erfcx(right: Callable[[jax.Array], jax.Array]) -> None:
    """From now on, let JAX's `erfcx` of float64 numbers be `right`."""
    if jax.__version_info__ >= (0, 12):
        return
    from jax._src.scipy import special

    faulty = special._erfcx
    special._erfcx = lambda x: right(x) if x.dtype == np.float64 else faulty(x)  # type: ignore
