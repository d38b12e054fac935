"""Labelled grids, on a spring with x = h/k."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import statmech_jax as sm
from tests.labels.test_solve import FIELD, SITES, H, K, assert_same
from tests.studies.models import magnet, pair, spring


@pytest.mark.parametrize(
    ("grid", "expected"),
    [
        ({"k": K, "h": H}, H / K),
        ({"k": K[::-1], "h": FIELD.T}, FIELD / K),
        (xr.Dataset({"k": K, "h": FIELD}), FIELD / K),
        (pd.DataFrame({"k": K.to_series(), "h": 2}), 2 / K),
        ({"h": [1, 2], "k": K.to_series()}, xr.DataArray([1, 2], {"h": [1, 2]}) / K),
    ],
)
def test_each_labelled_dimension_is_one_axis(grid, expected):
    assert_same(sm.sweep(spring, grid, chunk=2)["x"], expected)


def test_series_that_only_number_their_rows_are_lists_but_a_frame_is_its_rows():
    frame = pd.DataFrame({"k": [1, 2], "h": [3, 5]})
    assert sm.sweep(spring, dict(frame))["x"].dims == ("k", "h")
    assert_allclose(sm.sweep(spring, frame)["x"], [3, 2.5])


def test_a_store_has_the_dimensions_and_resumes(tmp_path):
    for _ in range(2):
        found = sm.sweep(spring, {"k": K, "h": FIELD.T}, out=tmp_path / "run")
        assert_same(found["x"], FIELD / K)
    stored = xr.open_zarr(tmp_path / "run")
    assert stored["x"].dims == ("metal", "run")
    assert_allclose(stored["x"], stored["h"] / stored["k"])
    with pytest.raises(ValueError, match="its values of k differ"):
        sm.sweep(spring, {"h": FIELD, "k": H.copy(data=K.values)}, out=tmp_path / "run")


def test_an_array_valued_control_keeps_its_labels():
    found = sm.sweep(pair, {"h": SITES.T, "k": H[:2]}).sel(run=20)
    assert_allclose(found["x"], [3 / 5, 2 / 5])
    assert list(found["site"]) == ["a", "b"]


def test_initial_states_align_with_the_grid():
    grid = {"T": [0.5, 0.6], "h": [0.0, 0.01]}
    start = xr.DataArray([[0.9, -0.9], [0.9, 0.9]], {"h": [0.01, 0], "T": [0.6, 0.5]})
    found = sm.sweep(magnet, grid, options=sm.Options(initial={"m": start}))
    assert_same(np.sign(found["m"]), np.sign(start))
    with pytest.raises(ValueError, match=r"only the grid's T has 0\.5"):
        sm.sweep(magnet, grid, options=sm.Options(initial={"m": start[:, :1]}))
