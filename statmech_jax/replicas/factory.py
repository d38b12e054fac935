"""`model`: from a statement to a model at each level."""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

from statmech_jax import Control, Max, Min, Model, Options
from statmech_jax import model as ordinary_model
from statmech_jax.extend import as_integer, reads_only, suggest
from statmech_jax.replicas.ansatz import RESULTS
from statmech_jax.replicas.finite import finite_model
from statmech_jax.replicas.franz_parisi import franz_parisi_model
from statmech_jax.replicas.full import full_model
from statmech_jax.replicas.statement import Conjugate, Overlap, Statement

POINTS, FEWEST_POINTS, MOST_POINTS = 129, 33, 1025  # time and memory go as their square
MOST_STEPS = 16  # beyond, float64 seldom resolves what a step gains
_NAMED = {"full": full_model, "franz_parisi": franz_parisi_model}


@dataclass(frozen=True, eq=False, repr=False)
class Factory:
    """A replicated free energy. `model` makes one, and calling it gives a `Model`."""

    _statement: Statement
    _models: dict[Any, Model] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "__doc__", self._statement.checked.__doc__)

    def __call__(
        self, rsb: int | Literal["full", "franz_parisi"] = 0, *, points: int = POINTS
    ) -> Model:
        """The model with up to `rsb` steps of breaking, or with full breaking.

        Beside its own variables and observables it has the results `q` (under the overlap's name),
        `weights`, `q_EA`, `steps`, `replicon` and `replicons`, and at full breaking `f_error`.

        Args:
            rsb: An integer from 0 to 16, or "full". "franz_parisi" gives one step at m = 1, with
                the results `q` and `q_EA`. Its f is then -T times the complexity of a glass.
            points: The size of the grid of each `channel`, from 33 to 1025.
        """
        if isinstance(rsb, str) and rsb in _NAMED:
            return self._kept(_NAMED[rsb], points)
        if isinstance(rsb, bool) or not (isinstance(rsb, Integral) and 0 <= int(rsb) <= MOST_STEPS):
            raise ValueError(
                f"rsb = {rsb!r} must be an integer from 0 to {MOST_STEPS}, or one of {[*_NAMED]}."
            )
        return self._kept(finite_model, points, int(rsb))

    def __repr__(self) -> str:
        return f'<Replicated {self._statement.checked.name}: call it with rsb=0, 1, ... or "full">'

    def _kept(self, build: Callable[..., Model], points: int, *arguments: int) -> Model:
        if (points := as_integer("points", points, FEWEST_POINTS)) > MOST_POINTS:
            raise ValueError(
                f"points = {points} is outside its range [{FEWEST_POINTS}, {MOST_POINTS}]."
            )
        key = build, points | 1, *arguments  # an odd grid has a point at its centre
        if key not in self._models:
            built = build(self._statement, *key[1:])
            self._models[key] = reads_only(self._statement.at_one_step())(built)
        return self._models[key]


def model(
    *,
    valid: Callable[..., Any] | None = None,
    options: Options | None = None,
    **declared: Overlap | Conjugate | Min | Max | Control,
) -> Callable[[Callable[..., Any]], Factory]:
    """Turn a replicated free energy into a `Factory` of models.

    The function returns f, or f and observables, from `pairs`, `logdet` and `channel` of its
    matrices. It is maximised over the overlap's levels and weights.

    Args:
        valid: As in `sm.model`.
        options: Likewise.
        **declared: One `Overlap`, any `Conjugate` matrices, and the declarations of `sm.model`,
            outermost first. Conjugates are always innermost.

    Examples:
        >>> import statmech_jax as sm
        >>> rp = sm.replicas
        >>> @rp.model(q=rp.Overlap(), T=sm.Control(0))
        ... def spherical(q, T):
        ...     return -rp.pairs(q**3) / (4 * T) - T * rp.logdet(q) / 2
        >>> spherical(rsb=1)
        <Model spherical: q, weights; controls T>
    """
    overlaps = {name: d for name, d in declared.items() if isinstance(d, Overlap)}
    conjugates = tuple(name for name, d in declared.items() if isinstance(d, Conjugate))
    if len(overlaps) != 1:
        raise TypeError(f"Declare one overlap, as in q=rp.Overlap(); there are {len(overlaps)}.")
    ((overlap, declaration),) = overlaps.items()
    numbers: Any = {n: Max(0, 1) if n in (overlap, *conjugates) else d for n, d in declared.items()}

    def build(function: Callable[..., Any]) -> Factory:
        checked = ordinary_model(valid=valid, options=options, **numbers)(function)
        statement = Statement(checked, overlap, declaration.susceptibility, conjugates)
        scalars = [*statement.variables, *checked.controls]
        for name in (*checked.variables, *checked.controls):
            if name in RESULTS or name[0] == "_":
                raise TypeError(f"{checked.name} has an argument {name!r}, which is reserved.")
        if isinstance(chi := declaration.susceptibility, str) and chi not in scalars:
            raise TypeError(
                f"susceptibility = {chi!r} names no variable or control. {suggest(chi, scalars)}"
            )
        statement.require_independent_bounds()
        return Factory(statement)

    return build
