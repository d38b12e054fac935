import csv
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from statmech_jax.reproduce import committee, committee_transition


def written(name, out):
    paths = committee.ITEMS[name](out)
    assert [path.name for path in paths] == [f"{name}.{end}" for end in ("png", "pdf", "csv")]
    assert all(path.stat().st_size for path in paths)
    with paths[-1].open() as file:
        return list(csv.DictReader(file))


def test_figure_1_is_drawn(tmp_path):
    assert [float(row["g"]) for row in written("committee_fig1", tmp_path)] == [0, 0, 1]


@pytest.mark.parametrize(
    ("figure", "K", "eps_g"),
    [
        (2, 1e12, -0.0091549341209707187),
        (3, 5e11, 0.021850284468850462),
        (4, 10, 0.036267585361827929),
        (5, math.inf, 0.027145123529737599),
        (6, 1e12, 0.011267585362181996),
    ],
)
def test_a_learning_curve_ends_at_its_reference_value(figure, K, eps_g, tmp_path):
    rows = written(f"committee_fig{figure}", tmp_path)
    end = next(row for row in rows if float(row["K"]) == K and float(row["alpha"]) == 20)
    assert_allclose(float(end["eps_g"]), eps_g, rtol=1e-10)


@pytest.mark.slow
def test_the_transition_is_drawn_with_its_order_and_place(tmp_path, monkeypatch):
    monkeypatch.setattr(committee_transition, "_UNITS", (2, 3, math.inf))
    rows = written("committee_transition", tmp_path)
    smooth = [row["kind"] == "continuous" for row in rows]
    assert smooth == [True, False, True, True, False, False]
    found = np.array([[row["alpha_transition"], row["alpha_branch"]] for row in rows], float)
    relu = [[6.0940738933] * 2, [6.2469863038, 6.2530295126], [2 * math.pi] * 2]
    erf = [[23.675957245] * 2, [34.431145651, 36.696445264], [69.087482943, math.inf]]
    assert_allclose(found, relu + erf, rtol=1e-9)


@pytest.mark.slow
def test_the_full_theory_is_drawn_beside_equation_11(tmp_path):
    rows = written("committee_microscopic", tmp_path)
    row = next(row for row in rows if row["K"] == "4" and float(row["alpha"]) == 30)
    assert_allclose([float(row["eps_g"]), float(row["eps_g_eq11"])], [0.0136, 0.0052], atol=5e-5)


@pytest.mark.slow
def test_online_learning_is_drawn_beside_the_equilibrium(tmp_path):
    rows = written("committee_online", tmp_path)
    fastest = [float(row["eps_g"]) for row in rows if row["eta"] == "1.0"]
    assert fastest[0] > 0.1 and abs(fastest[-1]) < 1e-10
    last = [row for row in rows if row["alpha"]][-1]
    assert_allclose(float(last["eps_g"]), 1 / (2 * float(last["alpha"])), rtol=0.1)
