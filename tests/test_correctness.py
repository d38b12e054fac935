"""A small seeded share of `python -m benchmarks correctness`, and checks of its own parts."""

import mpmath
import numpy as np
import pytest

from benchmarks.correctness import command
from benchmarks.correctness.families import FAMILIES
from benchmarks.correctness.family import Truth
from benchmarks.correctness.trial import Answers, judge, run_trial

SHARE = {
    "wells": 1000,
    "magnets-6": 60,
    "conjugate": 100,
    "narrow-peak": 20,
    "far-weight": 20,
    "integrands": 100,
    "laws": 50,
    "crossing": 100,
    "ridge": 200,
    "potts": 100,
    "populations": 100,
    "plane-wells": 200,
    "needles-minimum": 60,
    "windows": 4,
}


@pytest.mark.parametrize("name", SHARE)
def test_a_share_of_a_family_meets_its_targets(name):
    trial = run_trial(FAMILIES[name], SHARE[name], seed=0)
    assert trial.met, "".join(command.offenders(trial, 3))


def lowest_state(name, found=None, **controls):
    exact = {key: np.array([value], np.longdouble) for key, value in controls.items()}
    truth = FAMILIES[name].truth(found, **exact)
    return truth.states[0, truth.free_energies[0].argmin()].astype(float)


WELLS = [0, -0.035569, 0.308132, -0.768316, 0.24159, 0.709887, -0.400883, -0.192493, 0.125]


@pytest.mark.parametrize(
    ("name", "controls", "state"),
    [
        ("wells", {"c": WELLS}, [0.802491128]),
        ("conjugate", {"J": 1, "h": 0.1, "T": 0.02}, [1, 1.1]),
        ("narrow-peak", {"weight": 1, "centre": 0.3, "width": 0.005}, [0.0841323171]),
        ("far-weight", {"b": 18, "c": 0}, [0.9999999848]),
        ("crossing", {"k": 1, "a": 0, "c": 0}, [0, 1]),
        ("crossing", {"k": 1, "a": 26, "c": 0}, [24, 2]),
    ],
)
def test_a_truth_gives_a_known_state(name, controls, state):
    np.testing.assert_allclose(lowest_state(name, **controls), state, rtol=0, atol=5e-10)


@pytest.mark.parametrize("alpha", [0.3, 1.0, 2.5])
def test_the_truth_of_ridge_regression_has_all_its_digits(alpha):
    with mpmath.workdps(50):
        a, lam = mpmath.mpf(alpha), mpmath.mpf(1e-11)
        b = lam + a - 1
        m = 1 - (mpmath.sqrt(b**2 + 4 * lam) - b) / 2
        mse = ((1 - m) ** 2 + m**2 / (4 * a)) / (1 - m**2 / a)
        state = [float(value) for value in (m, mse - 1 + 2 * m, m / (a - m))]
    found = lowest_state("ridge", alpha=alpha, lam=1e-11, noise=0.25)
    np.testing.assert_allclose(found, state, rtol=1e-15)


def test_the_truth_of_a_magnet_leaves_the_metastable_state_that_it_is_given():
    J, h = np.full((6, 6), 1 / 6), np.full(6, 0.01)
    m = mpmath.findroot(lambda m: m - mpmath.tanh(2 * (m + 0.01)), 1)
    found = lowest_state("magnets-6", -np.ones((1, 6)), J=J, h=h, T=0.5)
    np.testing.assert_allclose(found, float(m), rtol=1e-15)


@pytest.mark.parametrize(
    ("x", "f", "status", "faults"),
    [
        (1.0, 0.0, "OK", []),
        (-1.0, 0.0, "OK", []),
        (3.0, 0.0, "OK", ["wrong"]),
        (1.0, 1e-6, "OK", ["wrong"]),
        (np.nan, 0.0, "OK", ["wrong"]),
        (1 + 1e-11, 0.0, "OK", ["beyond_error"]),
        (np.nan, np.nan, "FAILED", ["unconverged"]),
        (3.0, 0.0, "AMBIGUOUS", []),
    ],
)
def test_the_verdict_where_two_states_tie_and_a_third_nearly_does(x, f, status, faults):
    truth = Truth(np.array([[[1.0], [-1.0], [3.0]]]), np.array([[0, 1e-16, 1e-12]]), True)
    answers = Answers._make(np.array([a]) for a in ([x], f, 1e-12, status == "OK", status))
    verdicts = judge(answers, truth)
    assert [fault for fault in command.FAULTS if getattr(verdicts, fault)[0]] == faults


def test_the_command_prints_a_table_and_saves_its_points(tmp_path, capsys):
    command.main(["wells", "--points", "20", "--seed", "1", "--save", str(tmp_path)])
    assert capsys.readouterr().out.splitlines()[2].startswith("| wells | 20 | 0 | 0 | 0 | 0 |")
    with np.load(tmp_path / "wells.npz") as saved:
        assert saved["c"].shape == (20, 9)
        np.testing.assert_allclose(saved["states"], saved["truth"], atol=1e-10)
