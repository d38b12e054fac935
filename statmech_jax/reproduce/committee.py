"""The figures of Afanah and Rosenow, arXiv:2512.16556, and three that go beyond them."""

from collections.abc import Callable
from pathlib import Path

from statmech_jax.reproduce import (
    committee_curves,
    committee_microscopic,
    committee_online,
    committee_sketch,
    committee_transition,
)

ITEMS: dict[str, Callable[[Path], list[Path]]] = {
    "committee_fig1": committee_sketch.figure_1,
    "committee_fig2": committee_curves.figure_2,
    "committee_fig3": committee_curves.figure_3,
    "committee_fig4": committee_curves.figure_4,
    "committee_fig5": committee_curves.figure_5,
    "committee_fig6": committee_curves.figure_6,
    "committee_transition": committee_transition.figure,
    "committee_microscopic": committee_microscopic.figure,
    "committee_online": committee_online.figure,
}
