"""Pictures of solutions and diagrams. matplotlib loads when the first one is drawn."""

from typing import Any

from statmech_jax.core.solution import draw
from statmech_jax.plot import diagram, plane, solution  # noqa: F401  (they register with draw)


def plot(subject: Any, /, *names: str, **settings: Any) -> Any:
    """Draw a solution, a diagram or a phase diagram, and return the matplotlib axes.

    `subject.plot(...)` does the same. Equilibrium is solid, a metastable state dashed and an
    unstable one dotted. matplotlib's global settings stay as they are.

    Args:
        subject: A `Solution` over a line or a plane of controls, a `Diagram` or one of its
            branches, or a `PhaseDiagram`.
        *names: The results to show, by default the first order parameter. A phase diagram is
            coloured by the one that is named, and else by phase.
        **settings: `ax=` draws into existing axes, and `x=` names what goes across. `shade=False`
            and `legend=False` leave those out of a diagram. The rest goes to matplotlib's lines,
            as `color=` and `label=` do.
    """
    return draw(subject, *names, **settings)
