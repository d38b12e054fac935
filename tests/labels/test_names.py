"""Python folds the letters of identifiers, so a string may spell a name in another way."""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import statmech_jax as sm
from statmech_jax.cli import main

MICRO, PHI, ELL, EPSILON = "\u00b5", "\u03d5", "\u2113", "\u03f5"


@sm.model(**{PHI: sm.Min(), MICRO: sm.Control(0)}, options=sm.Options(starts=1))
def well(φ, μ, l=1.0):  # noqa: E741
    return φ**2 / 2 - μ * l * φ, {EPSILON: 2 * φ}


def test_a_solve_takes_and_gives_names_as_typed():
    sol = sm.solve(well, **{MICRO: [1, 2], ELL: 3}, options=sm.Options(initial={PHI: 1}))
    assert MICRO in sol
    assert_allclose([sol[MICRO], sol[PHI], sol["ε"]], [[1, 2], [3, 6], [6, 12]])
    assert_allclose(sol.plot(PHI, x=MICRO).lines[0].get_xydata(), [[1, 3], [2, 6]])
    plt.close()


def test_a_name_in_two_spellings_is_refused():
    with pytest.raises(TypeError, match="is given twice"):
        sm.solve(well, μ=1, **{MICRO: 2})


def test_studies_take_and_give_names_as_typed():
    ds = sm.sweep(well, {MICRO: [1, 2]}, gradients=[PHI], options=sm.Options(initial={PHI: 0}))
    assert_allclose(ds["d_φ_d_l"], [1, 2])
    assert sm.sensitivity(well, PHI, μ=2)[ELL] == pytest.approx(2)
    result = sm.fit(well, {PHI: 6}, free={MICRO: 1}, fixed={ELL: 2}, sigma={"φ": 1})
    assert [result.values[MICRO], result.errors["μ"]] == pytest.approx([3, 0.5])


def test_a_diagram_takes_names_as_typed():
    (level,) = sm.branches(well, MICRO, (1, 3), **{ELL: 2}).where(PHI, 4)
    assert_allclose(level.at(**{ELL: pd.Series([1, None], dtype="Float64")}), [4, np.nan])
    assert level.value == pytest.approx(2) and level.jump[PHI] == 0


def test_the_command_line_takes_names_as_typed(capsys, monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    main(["solve", f"{__file__}:well", f"{MICRO}=1.5,2.5", f"{ELL}=3", "--show", PHI])
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert rows[-3:] == [["μ", "φ"], ["1.5", "4.5"], ["2.5", "7.5"]]
