"""What a caller may choose about a solve."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from statmech_jax.core.complex_parts import in_parts

STARTS, MAX_STEPS = 16, 100
# From a given start the steps are shorter, so that they keep to its basin.
DESCENT_STEPS, ITERATION_STEPS = 500, 3000
MOST_STARTS = 100_000  # those of one point are in memory together, each with a Hessian
TOLERANCE, SAMPLED_TOLERANCE = 1e-10, 1e-3


@dataclass(frozen=True, kw_only=True)
class Options:
    """Settings of a solve. One left at `None` takes the model's default, else the library's.

    Args:
        starts: The number of starts of the search, up to 100,000. One start is a local solve, and
            is the default if `initial` is given. Otherwise the default is 16, and more where they
            find several states, until the search has settled. On a fine grid, that default searches
            only as many points as the others need to follow.
        initial: Values of order parameters for the first start. They broadcast with the controls.
        tolerance: The accuracy that counts as converged, by default 1e-10 (1e-3 with a sampled
            rule). It is relative to the distance from the nearest finite end of the domain, as
            far as float64 resolves it, and to max(1, |x|) for an unbounded order parameter.
            `sm.evolve` and `sm.iterate` have their own default and measure.
        max_steps: The most Newton steps from one start, by default 100. With `initial` that is
            500 if all variables have one sense, and 3,000 for equations.
        nested_lines: Whether `solve` under `jit` or `vmap` compiles the last resort of an average
            in two or three dimensions, which takes a minute. By default it does not, and a point
            that no grid resolves is `INEXACT`. A plain call compiles it when a point needs it.
    """

    starts: int | None = None
    initial: Mapping[str, Any] | None = None
    tolerance: float | None = None
    max_steps: int | None = None
    nested_lines: bool | None = None

    def __post_init__(self) -> None:
        for name in ("starts", "max_steps"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, Integral) or value < 1):
                raise ValueError(f"{name} = {value!r} must be an integer of at least 1.")
        if self.starts is not None and self.starts > MOST_STARTS:
            raise ValueError(f"starts = {self.starts} is outside its range [1, {MOST_STARTS}].")
        tolerance = self.tolerance
        if tolerance is not None and not (isinstance(tolerance, Real) and 0 < float(tolerance) < 1):
            raise ValueError(f"tolerance = {tolerance!r} must be a number in (0, 1).")
        if self.nested_lines not in (None, True, False):
            raise TypeError(f"nested_lines = {self.nested_lines!r} must be True or False.")
        if self.initial is not None and not isinstance(self.initial, Mapping):
            raise TypeError(
                f"initial = {self.initial!r} must map names to values, as in initial={{'m': 0.9}}."
            )


def with_defaults(options: Options | None, defaults: Options) -> Options:
    """`options`, with what it leaves open taken from `defaults`."""
    if options is None:
        return defaults
    if not isinstance(options, Options):
        raise TypeError(f"options = {options!r} must be an sm.Options, as in sm.Options(starts=1).")
    given = {name: value for name, value in vars(options).items() if value is not None}
    if options.initial:
        given["initial"] = in_parts(options.initial)
        given.setdefault("starts", 1)
    return replace(defaults, **given)


def count_starts(options: Options) -> int:
    """The number of starts, or of those in each round of a search that adapts."""
    return int(options.starts or (1 if options.initial else STARTS))


def adapts(options: Options) -> bool:
    """Whether the search adds starts until it has settled."""
    return options.starts is None and not options.initial
