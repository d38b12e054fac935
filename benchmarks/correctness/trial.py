"""Solve a family's points, and judge each answer by the truth."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth

EPS = float(np.finfo(float).eps)
# The next three are relative to max(1, |value|).
WRONG = 1e-8  # a hundred times the default tolerance
TIE = 64 * EPS  # free energies this close cannot be ranked from their float64 values
ROUNDING = 4 * EPS  # what writing the state and the truth as float64 may add to `error`
MOST_BEYOND_ERROR = 1e-3  # the target for the share of points whose `error` is too small
GRIDS, STEP = ((2**14,), (128, 128)), 2**-14  # a line goes all the way from one draw to another
TRUTH_BLOCK = 2**14  # numbers among the controls of one call of a truth, which bounds its memory


class Answers(NamedTuple):
    """What the solver said."""

    states: Float[np.ndarray, "points variables"]
    free_energy: Float[np.ndarray, " points"]
    error: Float[np.ndarray, " points"]
    converged: Bool[np.ndarray, " points"]
    status: np.ndarray
    """By name."""


class Verdicts(NamedTuple):
    """How the answers compare with the truth."""

    truth: Float[np.ndarray, "points variables"]
    """The right state, and of several the nearest."""
    wrong: Bool[np.ndarray, " points"]
    """Converged, with the wrong state or the wrong f."""
    beyond_error: Bool[np.ndarray, " points"]
    """Converged and right, but further from the truth than `error` says."""
    unconverged: Bool[np.ndarray, " points"]
    """Not converged, unless it is `AMBIGUOUS` where the family allows that."""


@dataclass(frozen=True)
class Trial:
    """One run of a family. The seconds are the solver's, with its compilation."""

    family: Family
    controls: Controls
    answers: Answers
    verdicts: Verdicts
    seconds: float

    @property
    def met(self) -> bool:
        """Whether all of the family's targets are met."""
        family, verdicts = self.family, self.verdicts
        return bool(
            verdicts.wrong.mean() <= family.most_wrong
            and verdicts.unconverged.mean() <= family.most_unconverged
            and (verdicts.wrong | verdicts.unconverged).mean() <= family.most_missed
            and verdicts.beyond_error.mean() <= MOST_BEYOND_ERROR
        )


def run_trial(family: Family, points: int, seed: int, on_grids: bool = False) -> Trial:
    """Draw, solve and judge. The points lie apart, or on lines and planes that are solved whole."""
    random = np.random.default_rng(seed)
    shapes = islice(cycle(GRIDS), math.ceil(points / math.prod(GRIDS[0])))
    grids = [(grid(family, random, shape), shape) for shape in shapes] if on_grids else []
    grids = grids or [(family.draw(random, points), (points,))]
    controls = {name: np.concatenate([own[name] for own, _ in grids]) for name in grids[0][0]}
    start = time.perf_counter()
    solved = [solve(family, *given) for given in grids]
    answers = Answers._make(map(np.concatenate, zip(*solved, strict=True)))
    seconds = time.perf_counter() - start
    parts = []
    for block in blocks(controls):
        some = Answers._make(a[block] for a in answers)
        exact = {name: value[block].astype(np.longdouble) for name, value in controls.items()}
        parts.append(judge(some, family.truth(some.states, **exact)))
    verdicts = Verdicts._make(np.concatenate(part) for part in zip(*parts, strict=True))
    return Trial(family, controls, answers, verdicts, seconds)


def grid(family: Family, random: np.random.Generator, shape: tuple[int, ...]) -> Controls:
    """Points from one draw part of the way to another along each axis, in one list."""
    shares = np.indices(shape).reshape(len(shape), -1).T * STEP
    drawn = family.draw(random, 1 + len(shape))
    return {name: v[0] + np.tensordot(shares, v[1:] - v[0], 1) for name, v in drawn.items()}


def solve(family: Family, controls: Controls, shape: tuple[int, ...]) -> Answers:
    """One call of `sm.solve` on a grid of this shape, with the default options."""
    if family.ask:
        return ask_each_point(family.ask, family.model, controls)
    if not isinstance(family.model, sm.Model):
        return solve_each_form(family, family.model, controls)
    shaped = {name: value.reshape(shape + value.shape[1:]) for name, value in controls.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sm.ConvergenceWarning)  # the statuses are counted
        solution = sm.solve(family.model, options=None, **shaped)
    rows = lambda name: np.reshape(np.asarray(solution[name]), (math.prod(shape), -1))
    return Answers(
        states=np.column_stack([rows(name) for name in family.variables]),
        free_energy=np.ravel(solution.free_energy),
        error=np.ravel(solution.error),
        converged=np.ravel(solution.converged),
        status=np.array([status.name for status in sm.Status])[np.ravel(solution.status)],
    )


def ask_each_point(ask: Callable, model: object, controls: Controls) -> Answers:
    """One call of `ask` for each point."""
    points = (dict(zip(controls, row, strict=True)) for row in zip(*controls.values(), strict=True))
    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        values, error, converged = map(
            np.array, zip(*(ask(model, **p) for p in points), strict=True)
        )
    return Answers(values, error * np.nan, error, converged, np.where(converged, "OK", "INEXACT"))


def solve_each_form(
    family: Family, model: Callable[[int], sm.Model], controls: Controls
) -> Answers:
    """One call for each run of points that share a model."""
    forms, parts = controls["form"].astype(int), []
    for run in np.split(np.arange(len(forms)), 1 + np.flatnonzero(np.diff(forms))):
        some = {name: value[run] for name, value in controls.items() if name != "form"}
        parts.append(solve(replace(family, model=model(int(forms[run[0]]))), some, run.shape))
    return Answers._make(map(np.concatenate, zip(*parts, strict=True)))


def blocks(controls: Controls) -> Iterator[slice]:
    """The points, in parts of `TRUTH_BLOCK` numbers."""
    (points,) = {len(value) for value in controls.values()}
    size = max(TRUTH_BLOCK // sum(value[0].size for value in controls.values()), 1)
    return (slice(first, first + size) for first in range(0, points, size))


def judge(answers: Answers, truth: Truth) -> Verdicts:
    """Compare each answer with the nearest of the states that tie for the lowest f."""
    scale = lambda value: np.maximum(1, abs(value))
    lowest = truth.free_energies.min(1)
    if not np.isfinite(lowest).all():
        raise RuntimeError("The truth has no state at some point, so nothing can be judged there.")
    tied = truth.free_energies <= (lowest + TIE * scale(lowest))[:, None]
    offsets = np.nan_to_num(abs(answers.states[:, None] - truth.states).max(2))
    state = truth.states[np.arange(len(tied)), np.where(tied, offsets, np.inf).argmin(1)]
    offset = abs(answers.states - state)
    right = (offset <= WRONG * scale(state)).all(1)
    if truth.has_free_energy:
        right &= abs(answers.free_energy - lowest) <= WRONG * scale(lowest)
    within_error = (offset <= answers.error[:, None] + ROUNDING * scale(state)).all(1)
    excused = (answers.status == "AMBIGUOUS") & truth.may_be_ambiguous
    return Verdicts(
        truth=state.astype(float),
        wrong=answers.converged & ~right,
        beyond_error=answers.converged & right & ~within_error,
        unconverged=~answers.converged & ~excused,
    )
