"""Turns JAX's errors in tracing a user's function into advice on what to write instead."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from jax import errors

# For the parts of SciPy that run a function of the user's, and have no twin in `jax.scipy`.
_IN_PLACE_OF = {
    "scipy.integrate": "Write a Gaussian average with sm.expect, another with sm.average, and an "
    "integral with sm.integrate.",
    "scipy.optimize": "Declare its unknown as a variable of the model, or use sm.prox.",
}
_MASK = (
    "picks entries by a traced condition, as e[e < 0] does, or hands one to numpy. The size of the "
    "result is then not known. Keep the shape, as in jnp.where(e < 0, e, 0).sum() or "
    "jnp.mean(e, where=e < 0)."
)


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Explain the errors of tracing in this block. `what` names the function."""
    try:
        yield
    except (errors.JAXTypeError, errors.NonConcreteBooleanIndexError) as error:
        if not (advice := _advice(error)):
            raise
        raise TypeError(f"{what} {advice}") from error


def _advice(error: Exception) -> str | None:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package = ".".join(frame.f_globals.get("__name__", "").split(".")[:2])
        if package in _IN_PLACE_OF:
            called = f"{package}.{frame.f_code.co_name}"
            return f"calls {called}, which JAX cannot trace. {_IN_PLACE_OF[package]}"
    match error:
        case errors.NonConcreteBooleanIndexError():
            return _MASK
        case errors.TracerArrayConversionError() if "shape bool[" in str(error):
            return _MASK
        case errors.ConcretizationTypeError() if "size argument" in str(error):
            return _MASK
        case errors.TracerBoolConversionError():
            return (
                "uses `if`, `and`, `or`, `min` or `max` on a traced value. Write "
                "jnp.where(condition, a, b), `&`, `|`, jnp.minimum or jnp.maximum instead."
            )
        case errors.TracerArrayConversionError():
            return (
                "calls numpy or scipy on a traced value. Use jax.numpy and jax.scipy instead: "
                "jnp.log for np.log."
            )
        case errors.ConcretizationTypeError() | errors.TracerIntegerConversionError():
            return (
                "needs a Python number from a traced value, as `math`, `float` and `range` do. "
                "Use jax.numpy instead: jnp.log for math.log. A count or a size cannot be a "
                "control: make the model inside a function that takes it."
            )
    return None
