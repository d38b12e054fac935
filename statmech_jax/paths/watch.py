"""A program run along a step, with interval bounds on each of its values between the samples.

A peak that is slight beside the result is not slight in the value that makes it. So every value on
the way is watched: in calls, branches and loops, and in the integrands of averages.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from statmech_jax._jax.batches import in_lanes
from statmech_jax._jax.programs import (
    Program,
    apply,
    has_own_rule,
    is_call,
    is_ours,
    label,
    scan_parts,
    subprograms,
    trace_program,
)
from statmech_jax.bounds.intervals import RULES, Interval, NoRule, enclose_equation
from statmech_jax.bounds.peaks import LARGEST, is_unpeaked, overshoot
from statmech_jax.bounds.rules import LINEAR, MOVES, divisor
from statmech_jax.core.refinement import AVERAGE
from statmech_jax.core.sketch import FIELDS

SAMPLES = 9  # in a step, with its ends, at which pulses, the domain and the target are checked
JITTER = 1e-9  # of a value: a peak that may be the error of a solver or of an average
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# The spans on which values are bounded: each sample, each part between two, and the whole step.
_EACH = np.arange(SAMPLES)
_FIRST, _LAST = np.r_[_EACH, _EACH[:-1], 0], np.r_[_EACH, _EACH[1:], SAMPLES - 1]


class Track(NamedTuple):
    """A value that moves.

    Attributes:
        samples: Along a first axis.
        bounds: On each span, along a first axis. None if it moves in straight lines, for then what
            is linear in it has no loose bounds.
    """

    samples: Array
    bounds: Interval | None = None

    @property
    def enclosure(self) -> Interval:
        """Its bounds, or those of the straight lines."""
        first, last = self.samples[_FIRST], self.samples[_LAST]
        return self.bounds or Interval(jnp.minimum(first, last), jnp.maximum(first, last))


Value = Any
"""A `Track`, or an array that stays the same."""


class Findings(NamedTuple):
    """Whether a value may have a peak that the samples miss, and an entry of a table is skipped."""

    peak: Array
    skip: Array


def watched(program: Program, arguments: Sequence[Value]) -> tuple[list[Value], Findings]:
    """The program's results, and what it has passed over."""
    watch = _Watch()
    results = program.interpret(watch.step, arguments)
    return results, watch.findings()


def is_polynomial_in(program: Program, moves: list[bool]) -> bool:
    """Whether the marked inputs pass only through sums, products and `scm.online`."""

    def is_plain(eqn: JaxprEqn, moves: list[bool]) -> bool:
        is_product = label(eqn) in ("mul", "dot_general", "square") or eqn.params.get("y", 0) > 0
        return is_product or _is_linear(eqn, moves)

    return not any(_reached_otherwise(is_plain, program, moves))


def _reached_otherwise(
    kind: Callable[[JaxprEqn, list[bool]], bool], program: Program, moves: list[bool]
) -> list[bool]:
    """For each result, whether the marked inputs reach it through an operation of another kind."""

    def step(eqn: JaxprEqn, operands: list[int]) -> list[int]:
        is_watched = any(operands) and not is_unpeaked(eqn)
        if is_watched and is_call(eqn):
            (body,) = subprograms(eqn).values()
            return body.interpret(step, operands, lambda _: 0)
        is_other = is_watched and not kind(eqn, [*map(bool, operands)])
        return [2 if is_other else max(operands, default=0)] * len(eqn.outvars)

    return [reach == 2 for reach in program.interpret(step, moves, lambda _: 0)]


def _is_linear(eqn: JaxprEqn, moves: list[bool]) -> bool:
    """Whether an operation is linear in the operands that move."""
    name, moving = label(eqn), [atom for atom, flag in zip(eqn.invars, moves, strict=True) if flag]
    if not all(_is(jnp.inexact, atom.aval) for atom in (*moving, *eqn.outvars)):
        return False
    if name in ("mul", "dot_general", "div"):
        return len(moving) == 1 and not (name == "div" and moves[1])
    return name in MOVES or name in LINEAR


@dataclass
class _Watch:
    """Collects the bounds in one program. A loop has another for its turn."""

    bounds: list[Interval] = field(default_factory=list)
    peaks: list[Array] = field(default_factory=list)
    skips: list[Array] = field(default_factory=list)

    def findings(self) -> Findings:
        # Small values are joined, since each test takes time to compile. Large ones need memory.
        flat = jax.tree.map(lambda a: jax.vmap(jnp.ravel)(a).astype(float), self.bounds)
        tested = [a for a in flat if a.low.shape[1] > LARGEST]
        if small := [a for a in flat if a.low.shape[1] <= LARGEST]:
            tested.append(jax.tree.map(lambda *ends: jnp.hstack(ends), *small))
        peaks = [*self.peaks, *map(_has_a_peak, tested)]
        return Findings(*(jnp.array([False, *found]).any() for found in (peaks, self.skips)))

    def note(self, found: Findings) -> None:
        self.peaks.append(found.peak.any())
        self.skips.append(found.skip.any())

    def call(self, function: Callable[..., Any], *operands: Value) -> list[Value]:
        like = lambda a: a.samples[0] if isinstance(a, Track) else a
        return trace_program(function, *map(like, operands))[0].interpret(self.step, operands)

    def step(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, moves = label(eqn), _moving(operands)
        if not any(moves):
            return apply(eqn, *operands)
        if is_unpeaked(eqn):
            return [*map(Track, _sampled(partial(apply, eqn), operands))]
        if name == AVERAGE:
            self.call(partial(_integrand, eqn.params["task"]), *operands)
        elif name in RULES or not _is_open(eqn):
            return self.operation(eqn, operands)
        elif is_call(eqn):
            (body,) = subprograms(eqn).values()
            return body.interpret(self.step, operands)
        elif name == "cond":
            cases = [b.interpret(self.step, operands[1:]) for b in subprograms(eqn).values()]
            pick = partial(self.call, lax.select_n, operands[0])
            return [pick(*case)[0] for case in zip(*cases, strict=True)]
        elif name == "scan":
            return self.scan(eqn, operands)
        elif name == "while":
            self.loop(eqn, operands)
        return [*map(_estimated, _sampled(partial(apply, eqn), operands))]

    def operation(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, moves = label(eqn), _moving(operands)
        tracks = [a for a in operands if isinstance(a, Track)]
        samples = _sampled(partial(apply, eqn), operands)
        is_straight, linear = all(a.bounds is None for a in tracks), _is_linear(eqn, moves)
        if is_straight and linear:
            return [*map(Track, samples)]
        if (at := divisor(name, eqn)) is not None and moves[at]:
            if _is(jnp.complexfloating, operands[at].samples):
                self.call(lambda z: 1 / (z.real**2 + z.imag**2), operands[at])
            elif name == "div" and moves[0]:  # the numerator may blur the peak
                self.call(lambda a: 1 / a, operands[1])
        if name in ("gather", "dynamic_slice") and not moves[0]:
            self.skips += [(abs(i.samples[-1] - i.samples[0]) > 1).any() for i in tracks]
        if is_straight and name in _COMPARISONS:  # an equality holds for no time at all
            return [*map(_estimated, samples)]
        try:
            bounds = _enclosed(eqn, operands)
        except NoRule:
            return [*map(_estimated, samples)]
        if name in ("dot_general", "reduce_sum"):
            bounds = [*map(_restored, samples, bounds)]
        is_copy = (name in MOVES and name != "select_n") or (len(tracks) == 1 and linear)
        self.bounds += [] if is_copy else bounds
        return [*map(Track, samples, bounds)]

    def scan(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        fixed, start, rows = scan_parts(eqn, operands)
        (body,) = subprograms(eqn).values()
        first, turn = _turns(body, fixed, start, rows)
        swap = lambda a: jax.tree.map(partial(jnp.swapaxes, axis1=0, axis2=1), a)
        by_turn = lambda values: [swap(a) if isinstance(a, Track) else a for a in values]
        settings = {name: eqn.params[name] for name in ("length", "reverse")}
        last, (stacked, found) = lax.scan(turn, first, by_turn(rows), **settings)
        self.note(found)
        return [*last, *by_turn(stacked)]

    def loop(self, eqn: JaxprEqn, operands: list[Value]) -> None:
        """Watch the turns of a `while`, until it has ended at every sample."""
        test, body = (subprograms(eqn)[part, 0] for part in ("cond_jaxpr", "body_jaxpr"))
        limits, rest = operands[: (n := eqn.params["cond_nconsts"])], operands[n:]
        first, turn = _turns(body, rest[: (n := eqn.params["body_nconsts"])], rest[n:], [])
        goes_on = lambda carry: _sampled(test, [*limits, *carry])[0]

        def further(now: tuple[Array, list[Value], Findings]) -> tuple:
            carry, (_, found) = turn(now[1], [])
            return now[0] & goes_on(carry), carry, jax.tree.map(jnp.logical_or, now[2], found)

        start = goes_on(first), first, _Watch().findings()
        self.note(lax.while_loop(lambda now: now[0].any(), further, start)[2])


def _turns(
    body: Program, fixed: list[Value], start: list[Value], rows: list[Value]
) -> tuple[list[Value], Callable[[list[Value], list[Value]], tuple]]:
    """The first carry of a loop, and its turn.

    Bounds would grow looser with each turn of an iteration, so what it carries is only estimated.
    A sum or a product over the turns keeps its bounds.
    """
    moves = _moving(start)
    for _ in start:
        moves = [*map(max, moves, body.reached([*_moving(fixed), *moves, *_moving(rows)]))]
    keeps_bounds = lambda eqn, moves: _is_linear(eqn, moves) or label(eqn) in ("max", "min")
    iterated = _reached_otherwise(
        keeps_bounds, body, [False] * len(fixed) + moves + [False] * len(rows)
    )

    def carried(value: Value, moves: bool, is_iterated: bool = False) -> Value:
        if not moves:
            return value
        if not isinstance(value, Track):
            value = Track(jnp.broadcast_to(value, (SAMPLES, *jnp.shape(value))))
        return _estimated(value.samples) if is_iterated or value.bounds is None else value

    def turn(carry: list[Value], row: list[Value]) -> tuple:
        results, found = watched(body, [*fixed, *carry, *row])
        return [*map(carried, results, moves, iterated)], (results[len(carry) :], found)

    return [*map(carried, start, moves)], turn


def _is_open(eqn: JaxprEqn) -> bool:
    """Whether to look inside: not into a search for an index, or a smooth function of our own."""
    inner = subprograms(eqn).values()
    if label(eqn) in ("scan", "while"):
        return any(_is(jnp.inexact, v.aval) for v in eqn.outvars)
    return bool(inner) and not (
        has_own_rule(eqn) and is_ours(next(iter(inner)).source.func_filename)
    )


def _integrand(task: Any, *operands: Array) -> Array:
    """That of an average, at a few fields. Whatever they pass, the average passes about as soon."""

    def at_fields(mean: Array, cov: Array, closed: tuple[Array, ...]) -> Array:
        z = np.outer(FIELDS, 1 / np.arange(1, len(mean) + 1))
        fields = (mean + z * jnp.sqrt(jnp.diagonal(cov))).reshape(
            -1, *task.f.program.example[-1].shape
        )
        return jax.vmap(task.f.function, (0, None))(fields, closed)

    return in_lanes(at_fields, *task.arguments.unflatten(operands)[:3])


def _sampled(function: Callable[..., list[Array]], operands: list[Value]) -> list[Array]:
    axes = [0 if moves else None for moves in _moving(operands)]
    given = (a.samples if isinstance(a, Track) else a for a in operands)
    return jax.vmap(function, axes, axis_size=SAMPLES)(*given)


def _enclosed(eqn: JaxprEqn, operands: list[Value]) -> list[Interval]:
    """On each span. An operand that occurs twice stays one, so that x * x is a square."""
    tracks = {id(a): a for a in operands if isinstance(a, Track)}
    if label(eqn) not in RULES or not all(_is_real(a.samples) for a in tracks.values()):
        raise NoRule(label(eqn))
    on_a_span = lambda spans: enclose_equation(eqn, [spans.get(id(a), a) for a in operands])
    return jax.vmap(on_a_span)({key: a.enclosure for key, a in tracks.items()})


def _estimated(samples: Array) -> Track:
    """A value without bounds, which is taken to be monotonic between two samples.

    It is unknown if it jumps, as an entry of a table or the sign of an eigenvector does. Values
    that jump together would have bounds that never tighten.
    """
    if not _is(jnp.floating, samples):
        return Track(samples, Track(samples).enclosure if _is_real(samples) else None)
    jumps = 2 * abs(jnp.diff(samples, 2, axis=0)).max(0) > jnp.ptp(samples, 0)
    return Track(samples, Track(jnp.where(jumps, np.nan, samples)).enclosure)


def _restored(samples: Array, bounds: Interval) -> Interval:
    """Those of a sum, in which the jumps of its terms may have cancelled."""
    return jax.tree.map(
        partial(jnp.where, jnp.isnan(bounds.low)), _estimated(samples).bounds, bounds
    )


def _has_a_peak(bounds: Interval) -> Array:
    """A bound that is merely loose is so all along the step, and tightens on each part of it."""
    seen = Interval(-_held(-bounds.low[:SAMPLES]), _held(bounds.high[:SAMPLES]))
    beyond = overshoot(bounds, seen)
    parts, whole = beyond[SAMPLES:-1], beyond[-1]
    most = jnp.nanmax(parts, 0)
    is_far = most > seen.high - seen.low + JITTER * seen.modulus.high
    is_local = (4 * parts >= most).sum(0) <= 2
    return (is_far & (is_local | ((2 * most >= whole) & (most < np.inf)))).any()


def _held(samples: Array) -> Array:
    """The most that the stages must see: a value at an end, or one that lasts for three samples."""
    lasting = jnp.minimum(jnp.minimum(samples[:-2], samples[1:-1]), samples[2:])
    return jnp.concatenate([samples[:1], lasting, samples[-1:]]).max(0)


def _moving(values: Sequence[Value]) -> list[bool]:
    return [isinstance(a, Track) for a in values]


def _is(kind: Any, array: Any) -> bool:
    return jnp.issubdtype(array.dtype, kind)


def _is_real(array: Array) -> bool:
    return any(_is(kind, array) for kind in (jnp.floating, jnp.integer, jnp.bool_))
