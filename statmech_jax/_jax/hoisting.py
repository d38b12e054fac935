"""Takes out of a program the work that is the same in every call, and has no derivatives.

XLA on a CPU leaves such work inside a loop, and compiles it again with each copy of the program.
"""

from dataclasses import replace

from statmech_jax._jax.arrays import Array
from statmech_jax._jax.lifting import Lifted
from statmech_jax._jax.programs import variables


def hoisted(lifted: Lifted, constants: list[Array]) -> tuple[Lifted, list[Array]]:
    """Compute now each `stop_gradient` that depends on no argument, and make it a constant."""
    program, given = lifted.program, [*lifted.arrays, *lifted.numbers]
    varying, steady = set(program.invars[len(given) :]), []
    for eqn in program.eqns:
        if eqn.effects or varying & variables(eqn.invars):
            varying.update(eqn.outvars)
        else:
            steady.append(eqn)
    stops = [eqn.outvars[0] for eqn in steady if eqn.primitive.name == "stop_gradient"]
    if not stops:
        return lifted, constants
    before = replace(program, invars=given, eqns=steady, outvars=stops).pruned()
    values = replace(lifted, program=before, shapes=[v.aval for v in stops])(constants)

    needed, kept = variables(program.outvars), []
    for eqn in reversed(program.eqns):
        if eqn.effects or needed.intersection(eqn.outvars).difference(stops):
            kept.append(eqn)
            needed |= variables(eqn.invars)
    used = {v: value for v, value in zip(stops, values, strict=True) if v in needed}
    after = replace(program, invars=[*used, *program.invars], eqns=kept[::-1])
    rewritten = replace(lifted, program=after, arrays=[*used, *lifted.arrays])
    return rewritten, [*used.values(), *constants]
