"""Cuts a program of scalars into kernels that XLA vectorises."""

import math
from typing import Any

from statmech_jax._jax.fusion.kernel import evaluate, run_together
from statmech_jax._jax.fusion.scalars import Scalar, downstream, needed

# LLVM does not vectorise a much longer loop, nor one with many more inputs or outputs.
LONGEST, WIDEST = 1500, 120
SHORTEST = 16  # fewer operations are left to XLA

# Any other primitive runs between two kernels. Inside one it may stop the vectorisation, as erf
# does, or abort the compiler, as lgamma does.
# fmt: off
INLINE = {
    "abs", "add", "add_any", "and", "ceil", "clamp", "convert_element_type", "div", "eq", "exp",
    "floor", "ge", "gt", "integer_pow", "is_finite", "le", "log", "log1p", "lt", "max", "min",
    "mul", "ne", "neg", "not", "or", "rsqrt", "select_n", "sign", "sqrt", "square", "sub", "xor",
    "one_minus_square",
}
# fmt: on


def compute(
    order: list[Scalar], targets: list[Scalar], values: dict[Scalar, Any], varies: set[Scalar]
) -> None:
    """Add `targets` to `values`. What does not vary is left for XLA to fold inside each kernel."""
    while pending := [scalar for scalar in needed(order, targets, values) if scalar in varies]:
        calls = [scalar for scalar in pending if scalar.name not in INLINE]
        later = downstream(pending, calls)
        calls = [call for call in calls if not any(s in later for s in call.operands)]
        feeding = [s for call in calls for s in call.operands]
        if not (piece := needed(pending, feeding, values) if calls else pending):
            evaluate(needed(order, calls, values), values)
            continue
        ready = values.keys() & varies
        inputs, outputs = _ports(piece, pending, ready, set(targets))
        piece = needed(order, outputs, ready)
        if len(piece) < SHORTEST:
            evaluate(piece, values)
        else:
            values |= run_together(piece, {s: values[s] for s in inputs}, outputs)
    evaluate(needed(order, targets, values), values)


def _ports(
    piece: list[Scalar], pending: list[Scalar], ready: set[Scalar], targets: set[Scalar]
) -> tuple[list[Scalar], list[Scalar]]:
    """The inputs and the outputs of as much of `piece` as fits into a kernel."""
    length = math.ceil(len(piece) / math.ceil(len(piece) / LONGEST))
    while True:
        inside = dict.fromkeys(piece[:length])
        read = targets.union(*(scalar.operands for scalar in pending if scalar not in inside))
        inputs = dict.fromkeys(s for scalar in inside for s in scalar.operands if s in ready)
        outputs = [scalar for scalar in inside if scalar in read]
        if max(len(inputs), len(outputs)) <= WIDEST:
            return list(inputs), outputs
        length = length * 15 // 16
