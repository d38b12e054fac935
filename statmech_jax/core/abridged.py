"""Traces in which an average or a proximal map only shows what it was given.

They are quick to make, and serve to compare programs. They cannot be run.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive

from statmech_jax.core.refinement import outside_any_model

_key = jax.make_user_context(None)  # of JAX's caches, which so keep these traces from real ones

_omitted = Primitive("omitted")
_omitted.def_abstract_eval(lambda name: ShapedArray((), np.float64))


@contextmanager
def abridging(key: object, jit: bool = True) -> Iterator[None]:
    """Abridge what is traced in this block. Under a new `key`, JAX's caches serve nothing."""
    with _key(key), jax.disable_jit(not jit):
        yield


@contextmanager
def in_full() -> Iterator[None]:
    """A block for real work, even within an abridged trace."""
    if not is_abridged():
        yield
        return
    with abridging(None), outside_any_model():
        yield


def is_abridged() -> bool:
    """Whether the present trace is."""
    return _key.value is not None


def omitted(name: str) -> jax.Array:
    """A factor that stands for a computation. It has no value, so none can leak into a result."""
    return _omitted.bind(name=name)
