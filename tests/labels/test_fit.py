"""Fits of J = 1 to exact data of the magnet m = tanh((Jm + h)/T)."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import statmech_jax as sm
from tests.studies.models import LOCAL, magnet, pair, spring

TS, HS = np.array([1.2, 1.5, 2, 3]), np.array([0.1, 0.2, 0.4, 0.8])
EXACT = [[brentq(lambda m, T=T, h=h: np.tanh((m + h) / T) - m, 0, 1) for h in HS] for T in TS]
DS = xr.Dataset({"m": (("T", "h"), EXACT)}, {"T": TS, "h": HS})
TABLE, ROWS = DS["m"].to_pandas(), DS.to_dataframe()
PEAK = TABLE.values == TABLE.values.max()
BARE = TABLE.rename_axis(index=None, columns=None)
M, T = (pd.Series(values, list("abcd")) for values in (TABLE[0.1].values, TS))


def fit(data, fixed, **arguments):
    return sm.fit(magnet, data, free={"J": 0.9}, fixed=fixed, options=LOCAL, **arguments)


@pytest.mark.parametrize(
    ("data", "fixed"),
    [
        (DS, DS.coords),
        (DS.transpose(), DS.drop_vars("m")),
        (DS.isel(T=[2, 0, 3, 1]), {"T": TS, "h": HS}),
        ({"m": TABLE}, {"T": TABLE.index, "h": TABLE.columns}),
        ({"m": BARE}, {"T": BARE.index, "h": BARE.columns}),
        (ROWS.iloc[::-1], ROWS.index),
        (ROWS, {name: ROWS.index.get_level_values(name) for name in ("T", "h")}),
        (ROWS, DS.coords),
        ({"m": M.iloc[::-1]}, {"T": T, "h": 0.1}),
        ({"m": [M.iloc[::-1], M]}, {"T": T, "h": 0.1}),
        ({"m": pd.DataFrame({"first": M, "second": M})}, {"T": T.iloc[::-1], "h": 0.1}),
        ({"m": pd.DataFrame({"first": M, "second": M})}, {"T": TS[:, None], "h": 0.1}),
        ({"m": M.values}, {"T": T, "h": 0.1}),
    ],
)
def test_labelled_data_meet_their_controls(data, fixed):
    result = fit(data, fixed)
    assert result.converged and result.values["J"] == pytest.approx(1, rel=1e-8)


@pytest.mark.parametrize("fixed", [DS.coords, {"T": TS[:, None], "h": HS}])
def test_plain_sigma_lies_as_the_data_do(fixed):
    with pytest.warns(UserWarning, match="Skipped 1 missing of 16"):
        result = fit(DS.where(DS["m"] < DS["m"].max(), 5), fixed, sigma=np.where(PEAK, np.nan, 1))
    assert result.values["J"] == pytest.approx(1, rel=1e-8)


def test_the_solution_has_the_labels_of_the_controls_and_not_the_repeats():
    repeated = DS["m"].expand_dims(repeat=2, axis=1)
    found = fit({"m": repeated}, DS.coords).solution.to_xarray()["m"]
    xr.testing.assert_allclose(found.reset_coords(drop=True), DS["m"])


OUTLIERS = [np.ma.masked_greater(np.where(np.arange(4) == i, 5, M), 1) for i in (0, 2)]


@pytest.mark.parametrize(
    "data",
    [
        OUTLIERS,
        ([OUTLIERS[0]], [list(OUTLIERS[1])]),
        [[pd.NA, *M.iloc[1:]], [None, *M.iloc[1:]]],
        [pd.Series(row, M.index).astype("Float64") for row in OUTLIERS],
    ],
)
def test_masks_count_at_any_depth(data):
    with pytest.warns(UserWarning, match="Skipped 2 missing of 8"):
        result = fit({"m": data}, {"T": T, "h": 0.1})
    assert result.skipped == 2 and result.values["J"] == pytest.approx(1, rel=1e-8)


@pytest.mark.parametrize(
    ("data", "fixed", "sigma", "message"),
    [
        ({"m": M.iloc[1:]}, {"T": T}, None, r"T and data\['m'\] cannot be .* only T has 'a'"),
        ({"m": M}, {"T": T}, T.iloc[:3], "only T has 'd'"),
        ({"m": M.iloc[::-1]}, {"T": T}, np.ones(4), "sigma.* has no labels along"),
        ({"m": DS["m"].values}, DS.coords, None, "could lie along several"),
        ({"m": BARE}, {"T": TS, "h": HS}, None, "T has no labels, and has the values of the data"),
        ({"m": pd.Series(M.values, TS)}, {"T": TS[::-1]}, None, "'index' in other places"),
        (DS, {"T": DS["T"]}, None, "h is left at its default"),
        (DS.sel(h=0.1), {"T": DS["T"]}, None, "h is left at its default"),
        (DS.rename(T="t"), DS.coords, None, "lacks 'T' of the fixed controls"),
        ({"m": TABLE[0.1]}, ROWS.index, None, "has several rows for"),
    ],
)
def test_data_that_do_not_meet_their_controls_are_refused(data, fixed, sigma, message):
    with pytest.raises(ValueError, match=message):
        fit(data, fixed, sigma=sigma)


def test_data_of_an_array_align_with_a_free_array():
    x = pd.DataFrame({"b": [2.0, 1.0], "a": [1.0, 0.5]}, pd.Index([1, 2], name="k"))
    free, sigma = {"h": pd.Series({"a": 0.0, "b": 0.0})}, pd.Series([2.0, 1.0], x.index[::-1])
    result = sm.fit(pair, {"x": x}, free=free, fixed={"k": x.index}, sigma=sigma)
    assert_allclose(result.values["h"], [1, 4])
    assert_allclose(result.errors["h"], np.array([1, 2]) / np.hypot(1, 1 / 4))


@pytest.mark.parametrize("seed", range(6))
def test_shuffled_and_transposed_labels_change_no_result(seed):
    rng = np.random.default_rng(seed)
    coords = {"metal": list("abc"), "run": [7, 8, 9], "day": pd.date_range("2020", periods=3)}

    def draw(*dims):
        return xr.DataArray(rng.uniform(1, 2, [3] * len(dims)), {dim: coords[dim] for dim in dims})

    def shuffled(array):
        array = array.isel({dim: rng.permutation(3) for dim in array.dims})
        array = array.transpose(*rng.permutation(array.dims).tolist())
        return array.to_pandas() if array.ndim < 3 and rng.random() < 0.5 else array

    k, h = draw("metal", "run"), draw("day", "run")
    found = sm.solve(spring, k=shuffled(k), h=shuffled(h)).to_xarray()["x"]
    assert found.size == 27 and abs(found.sel(coords) - h / k).max() < 1e-12

    x, sigma = draw(*coords), draw("day", "metal")
    data, fixed = {"x": shuffled(x)}, {"k": shuffled(k)}
    result = sm.fit(spring, data, free={"h": 1.0}, fixed=fixed, sigma=shuffled(sigma))
    best = (x / k / sigma**2).sum() / (1 / (k * sigma) ** 2).sum()
    assert result.values["h"] == pytest.approx(best.item(), rel=1e-7)
    assert abs(result.solution.to_xarray()["x"].reindex_like(k) - best / k).max() < 1e-6


def test_a_whole_table_as_data_is_pointed_to_fixed():
    magnet, table = sm.classics.curie_weiss(), pd.DataFrame({"T": [1.5, 2], "m": [0.2, 0.1]})
    with pytest.raises(ValueError, match=r"'T', which is a control .* Give it in fixed"):
        sm.fit(magnet, table, free={"h": 0.1})
    with pytest.raises(TypeError, match="missing the control 'T': give it in fixed"):
        sm.fit(magnet, table.set_index("T"), free={"h": 0.1})


def test_rows_that_are_only_numbered_are_not_paired_with_rows_that_were_sorted():
    raw = pd.DataFrame({"T": [3.0, 1.5, 2], "h": [0.4, 0.1, 0.2], "m": [0.2, 0.2, 0.2]})
    mean = raw.groupby("T")["m"].mean()
    with pytest.raises(ValueError, match="h has an unnamed index with the labels 0, 1, 2"):
        sm.fit(sm.classics.curie_weiss(), {"m": mean}, free={"T": 2.0}, fixed={"h": raw["h"]})
