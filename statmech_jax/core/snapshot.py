"""A record of what a function computes now, to tell whether a value that it reads has changed.

The record is the function's traced program, so no way of reading a value can escape it. It is
quick to take, since it is `abridged`.
"""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from statmech_jax._jax.arrays import is_traced
from statmech_jax._jax.contents import contents
from statmech_jax._jax.programs import repeated_operations, trace_program
from statmech_jax.core.abridged import abridging
from statmech_jax.core.model import Model, require_model
from statmech_jax.core.problem import Values, shapes_of, value_of
from statmech_jax.core.refinement import CHEAPEST, tracing
from statmech_jax.core.returned import from_model

Subject = Model | Callable[..., Any]
NUMBER = jax.ShapeDtypeStruct((), np.float64)
MOST_UNROLLED = 500  # operations that loops may be written out to


class Snapshot(NamedTuple):
    """Two are equal if they are of the same program.

    Attributes:
        is_traced: Whether the program closes over traced values, which may differ all the same.
    """

    contents: Hashable
    is_traced: bool


def snapshot(subject: Subject, *example: Any) -> Snapshot | None:
    """What a function or a model reads from outside, to compare with an earlier record.

    Use it to keep what you have computed from a user's function for as long as that is valid.

    Args:
        subject: A model, or a function that JAX can trace.
        *example: Arguments like those that the function gets. By default each is one number.

    Returns:
        A record that supports `==`, or `None` if it cannot be told, as for a traced value.
    """
    record = take_snapshot(subject, *example)
    return None if record is None or record.is_traced else record


def reads_only(*subjects: Subject) -> Callable[[Model], Model]:
    """Decorate a model that reads from outside through these functions or models alone.

    They are then traced at each call in its place, which is quicker. With none, nothing is.
    """

    def decorate(model: Model) -> Model:
        require_model(model)
        return replace(model, reads=subjects)

    return decorate


def take_snapshot(subject: Subject, *example: Any) -> Snapshot | None:
    """`snapshot`, also of what closes over traced values."""
    if isinstance(subject, Model) and subject.reads is not None:
        parts = [part for part in map(take_snapshot, subject.reads) if part]
        is_whole = len(parts) == len(subject.reads)
        return Snapshot((*parts,), any(part.is_traced for part in parts)) if is_whole else None
    try:
        return _traced(*_with_arguments(subject, example))
    except Exception:  # a user's function may fail in any way; its real use will say how
        return None


def _traced(function: Callable[..., Any], *example: Any) -> Snapshot:
    # A jitted helper reads its globals again only under a new key, and JAX never drops what it has
    # cached under one. With `jit` off it caches next to nothing, but it writes out every loop.
    with abridging("for its size"):
        is_long = repeated_operations(trace_program(function, *example)[0]) > MOST_UNROLLED
    with abridging(object(), jit=is_long), tracing(CHEAPEST) as averages:
        program, shapes = trace_program(function, *example)
        whole = contents(program), jax.tree.structure(shapes), *vars(averages).values()
    hash(whole)
    return Snapshot(whole, is_traced([*program.constants.values()]))


def _with_arguments(subject: Subject, example: tuple[Any, ...]) -> tuple[Any, ...]:
    """A function that reads all that `subject` does, and arguments to trace it with."""
    if isinstance(subject, Model):
        return partial(_all_parts, subject), shapes_of({**subject.variables, **subject.controls})
    if example:
        return lambda *given: subject(*given), *example
    parameters = inspect.signature(subject).parameters.values()
    numbers = [NUMBER for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = {p.name: NUMBER for p in parameters if p.kind is p.KEYWORD_ONLY}
    return lambda numbers, named: subject(*numbers, **named), numbers, named


def _all_parts(model: Model, values: Values) -> tuple[Any, ...]:
    """The model's results, and all that its declarations compute."""
    declared = [*model.variables.values(), *model.controls.values()]
    parts = [getattr(d, part, None) for d in declared for part in ("lower", "upper", "start")]
    results = from_model(model, model.function(**values), values)
    return results, [value_of(part, values) for part in (*parts, model.valid)]
