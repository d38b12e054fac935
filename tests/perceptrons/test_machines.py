import math

import numpy as np
import pytest

from statmech_jax.perceptrons import machine
from tests.perceptrons.reference import ROWS

_name = lambda row: f"{row['decoder']}-{row['K']}"


@pytest.mark.parametrize("row", ROWS["pure"], ids=_name)
def test_the_pure_rows_hold(row):
    named = row["decoder"] in ("and", "or", "parity", "committee")
    found = machine(row["K"], row["decoder"] if named else row["allowed"])
    assert found["alpha_c"] == pytest.approx(row["alpha_c"], rel=1e-11)
    expected = {f"c{m}": c for m, c in enumerate(row["c"], 1) if row["K"] <= 12 or m < 3}
    expected[f"c{row['K']}"] = row.get("cK", row["c"][-1])
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-11)


@pytest.mark.parametrize("row", ROWS["tree_rs"], ids=_name)
def test_large_machines_hold(row):
    assert machine(row["K"], row["decoder"])["alpha_c"] == pytest.approx(row["alpha"], rel=1e-8)


@pytest.mark.parametrize(("K", "counts"), [(7, [0, 4]), (12, [1, 5, 12]), (26, [0, 25])])
def test_wide_gaps_agree_with_sampled_patterns(K, counts):
    t = np.sort(np.random.default_rng(K).normal(size=(50_000, K)), axis=1)
    d2 = np.stack(
        [
            (np.maximum(t[:, :n], 0) ** 2).sum(1) + (np.minimum(t[:, n:], 0) ** 2).sum(1)
            for n in counts
        ]
    )
    c1, found = 1 - 2 * np.array(counts)[d2.argmin(0)] / K, machine(K, counts)
    for value, sample in ((1 / found["alpha_c"], d2.min(0)), (found["c1"], c1)):
        assert abs(value - sample.mean()) < 4 * sample.std() / math.sqrt(len(sample))


def test_a_decoder_that_accepts_everything_has_no_limit():
    assert machine(2, [0, 1, 2])["alpha_c"] == math.inf


def test_above_twelve_units_only_three_correlations_come_unasked():
    assert list(machine(13, "and")) == ["alpha_c", "c1", "c2", "c13", "error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, "comittee"), "Did you mean 'committee'"),
        ((3, [4]), r"outside its range \[0, 3\]"),
        ((3, []), "empty"),
        ((3, 1), "list of the accepted counts"),
        ((3, [True, False, True, False]), "truth table"),
        ((3, "and", 2), "rsb = 2"),
        ((7, "committee", 1), "only parity"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        machine(*arguments)
