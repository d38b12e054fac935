"""What the simulations of real networks share: their result, and the checks on their sizes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from statmech_jax._jax.arrays import is_traced
from statmech_jax.core.controls import as_float
from statmech_jax.core.names import suggest

Floats = NDArray[np.float64]
_MOST_NUMBERS = 2**29  # in one array: 4 GiB


class Measurements(Mapping[str, Floats]):
    """The means of `samples`, for a dataclass whose first field says where they were taken."""

    samples: Mapping[str, Floats]

    @property
    def error(self) -> dict[str, Floats]:
        """The standard error of each mean."""
        return {n: v.std(-1, ddof=1) / np.sqrt(v.shape[-1]) for n, v in self.samples.items()}

    def __getitem__(self, name: str) -> Floats:
        if name not in self.samples:
            raise KeyError(f"{name!r} was not measured. {suggest(name, self.samples)}")
        return self.samples[name].mean(-1)

    def __iter__(self) -> Iterator[str]:
        return iter(self.samples)

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        text = lambda a, digits: np.array2string(np.asarray(a), precision=digits, threshold=6)
        rows = [f"  {n} = {text(self[n], 5)} ± {text(e, 5)}" for n, e in self.error.items()]
        name, where = next(iter(vars(self).items()))
        return "\n".join([f"{type(self).__name__} at {name} = {text(where, 5)}", *rows])


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(Measurements):
    """Measurements on independent samples. `result[name]` is their mean, in the shape of `alpha`.

    Attributes:
        alpha: The loads that were simulated. With a whole number of patterns, they are the
            nearest to those asked for.
        samples: Each sample's own measurements, along a last axis.
    """

    alpha: Floats
    samples: Mapping[str, Floats]


def gathered(rows: list[dict[str, Floats]], shape: tuple[int, ...]) -> dict[str, Floats]:
    """The samples at each load, as arrays of shape (*shape, ..., samples)."""
    stacked = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return {name: a.reshape(*shape, *a.shape[1:]) for name, a in stacked.items()}


def checked_loads(alpha: Any) -> Floats:
    """`alpha` as a non-empty array of finite loads."""
    if is_traced(alpha):
        raise TypeError("A simulation cannot run under jit, vmap or grad: give alpha as an array.")
    loads = as_float("alpha", alpha)
    if not loads.size or not (np.isfinite(loads) & (loads >= 0)).all():
        raise ValueError(f"alpha = {alpha!r} must hold one or more loads in the range [0, inf).")
    return loads


def require_room(what: str, numbers: float, advice: str) -> None:
    """Refuse an array that would exhaust the memory."""
    if numbers > _MOST_NUMBERS:
        raise ValueError(f"{what} would take {numbers / 2**27:.3g} GiB. {advice}")
