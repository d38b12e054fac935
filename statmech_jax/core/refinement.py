"""How the solver asks the averages inside a free energy for a finer or a different rule.

The solver traces a model with a `QuadratureLevel` of two traced integers, so one compiled kernel
serves every rule. It solves at `probe = 0`, finds how each `probe` from 1 to the declared number
moves the state, and takes `SAFETY` times the largest change as the error. While that exceeds the
tolerance it raises `level`, as far as the averages allow.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

SAFETY = 2.0
"""The error of an average, over its largest change under the comparison rules."""

AVERAGE = "normal_moments"
"""The name of the operation that stands for an average of `expect` in a traced program."""


class QuadratureLevel(NamedTuple):
    """Which rule the averages use: int32 scalars that may be traced and batched.

    Attributes:
        level: 0 for the cheapest rule. A rule that the user chose ignores it.
        probe: 0 for the rule itself; from 1 on, one of the rules that it is compared with.
    """

    level: Any
    probe: Any


CHEAPEST = QuadratureLevel(np.int32(0), np.int32(0))


@dataclass(eq=False)
class QuadratureSpec:
    """What the averages in one trace of a model have declared. No probes means no averages.

    Attributes:
        lean: Whether the trace leaves out the levels that need more code: see `is_traced_for`.
        continued: See `is_continued`.
        sketched: See `sketched_at`.
        grows_at: The first such level, if there is one.
        hazards: See `declare_hazard`.
    """

    quadrature: QuadratureLevel | None
    max_level: int = 0
    probes: int = 0
    sampled: bool = False
    cost: int = 0
    lean: bool = False
    grows_at: int | None = None
    continued: bool = False
    sketched: tuple[float, ...] = ()
    hazards: tuple[str, ...] = ()

    @property
    def present(self) -> bool:
        """Whether the model has an average, or declares a cost like that of one."""
        return bool(self.probes or self.cost)


# Unlike a context variable, this is part of the key of JAX's trace caches. Each spec is a new
# key, so a helper under the user's own jit is traced again and sees the quadrature too.
_spec = jax.make_user_context(None)


@contextmanager
def tracing(
    quadrature: QuadratureLevel,
    lean: bool = False,
    continued: bool = False,
    sketched: tuple[float, ...] = (),
) -> Iterator[QuadratureSpec]:
    """Hand `quadrature` to every average traced in this block, and collect what they declare."""
    spec = QuadratureSpec(quadrature, lean=lean, continued=continued, sketched=sketched)
    try:
        with _spec(spec):
            yield spec
    finally:
        spec.quadrature = None  # the caches keep the QuadratureSpec, and must not keep its tracers


def outside_any_model() -> AbstractContextManager[None]:
    """A block that no enclosing `tracing` reaches."""
    return _spec(None)


def declare_average(
    *, max_level: int = 0, probes: int = 1, sampled: bool = False, cost: int = 0
) -> QuadratureLevel:
    """Declare an average, and get the rule to compute it with: the cheapest outside the solver.

    Call this while the model is traced, not in a derivative rule, and pass the quadrature to such a
    rule as an argument. An average must accept a level or a probe above its own last one.

    Args:
        max_level: The last level at which the average gets finer.
        probes: How many comparison rules it needs for an error that covers the truth.
        sampled: Whether it is random or quasi-random, which makes the default tolerance 1e-3.
        cost: About how many nodes it visits, if a loop hides them. Fewer points then share a block.
    """
    spec = _spec.value
    if spec is None or spec.quadrature is None:
        return CHEAPEST
    spec.max_level = max(spec.max_level, max_level)
    spec.probes = max(spec.probes, probes)
    spec.sampled |= sampled
    spec.cost = max(spec.cost, cost)
    return spec.quadrature


def declare_hazard(text: str) -> None:
    """Name a cause of NaN that a trace cannot rule out, for the warning about failed points."""
    spec = _spec.value
    if spec is not None and text not in spec.hazards:
        spec.hazards += (text,)


def with_quadrature_error(
    compute: Callable[[], jax.Array], level: ArrayLike = 0
) -> tuple[jax.Array, jax.Array]:
    """`compute()` outside a model, and its error from the comparison rules that it declares.

    Args:
        compute: A function of no arguments that calls `declare_average`, and returns an array.
        level: The level of its averages, which may be traced.
    """

    def at(probe: ArrayLike) -> tuple[jax.Array, int]:
        with tracing(QuadratureLevel(level, probe)) as spec:
            return compute(), spec.probes

    value, probes = at(0)
    if not probes:
        return value, jnp.zeros_like(value)
    others = (
        at(1)[0][None] if probes == 1 else jax.lax.map(lambda k: at(k)[0], 1 + np.arange(probes))
    )
    return value, SAFETY * jnp.where(others == value, 0, abs(others - value)).max(axis=0)


def is_refining() -> bool:
    """Whether someone is choosing the rules of the averages, as the solver does."""
    return _spec.value is not None


def is_continued() -> bool:
    """Whether an average should go on analytically to a slightly indefinite covariance.

    A branch of a matrix order parameter is followed a little way past its bounds, which keep the
    states themselves inside.
    """
    return _spec.value is not None and _spec.value.continued


def sketched_at() -> tuple[float, ...]:
    """The few standard deviations, if any, at which an average should only take its integrand.

    Such a trace has no loop, and is never solved. It lays open the values inside an integrand.
    """
    return () if _spec.value is None else _spec.value.sketched


def is_traced_for(level: int) -> bool:
    """Whether this trace must hold the code that an average needs only from `level` on.

    A model with such code is traced twice, and the larger program is compiled when a point first
    reaches that level.
    """
    spec = _spec.value
    if spec is None:
        return True
    spec.grows_at = min(level, spec.grows_at or level)
    return not spec.lean
