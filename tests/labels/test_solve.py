"""Labelled controls, on a spring with x = h/k and on a pair of them."""

import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import statmech_jax as sm
from tests.studies.models import LOCAL, magnet, pair, spring

K = xr.DataArray([1.0, 2, 4], {"metal": ["Fe", "Co", "Ni"]})
H = xr.DataArray([3.0, 5, 7], {"run": [10, 20, 30]})
FIELD = (K + H).rename("h")
SITES = xr.DataArray([[1.0, 2], [3, 4]], {"run": [10, 20], "site": ["a", "b"]})


def unnamed(array):
    table = array.to_pandas().rename_axis(None)
    return table if array.ndim == 1 else table.rename_axis(columns=None)


def assert_same(found, expected):
    found = found.reset_coords(drop=True)
    xr.testing.assert_allclose(found, expected.transpose(*found.dims).reindex_like(found))
    assert found.size == expected.size


@pytest.mark.parametrize(
    ("k", "h", "expected"),
    [
        (K, H, H / K),
        (K.to_series(), H.to_series(), H / K),
        (K, FIELD.T[::-1, ::-1], FIELD / K),
        (K[::-1], unnamed(FIELD).rename_axis(columns="run"), FIELD / K),
        (unnamed(K), FIELD.T, FIELD / K),
        (K, [3.0, 5, 7], H.values / K),
        (K[:2] + 0 * H, H.values, H / K[:2]),
        (K.variable, H, (H / K).drop_vars("metal")),
    ],
)
def test_controls_broadcast_by_their_labels_and_give_them_back(k, h, expected):
    assert_same(sm.solve(spring, k=k, h=h).to_xarray()["x"], expected)


def test_a_plain_control_may_add_axes_in_front():
    found = sm.solve(spring, k=K, h=[[1], [2]]).to_xarray()["x"]
    assert found.dims == ("h", "metal") and found.sel(h=2, metal="Ni") == pytest.approx(0.5)


def test_the_widest_control_sets_the_order_of_the_axes():
    assert_allclose(sm.solve(spring, k=H, h=FIELD)["x"], FIELD.values / H.values)


def test_a_dataset_its_coordinates_and_a_frame_unpack():
    ds = xr.Dataset(coords={"k": K.values, "h": H.values[:2]})
    for controls in (ds.coords, ds.to_dataframe().index.to_frame(), {**ds.indexes}):
        found = sm.solve(spring, **controls).to_xarray()["x"]
        assert_same(found.unstack(), (ds["h"] / ds["k"]))
    assert_same(sm.solve(spring, **xr.Dataset({"k": K, "h": H})).to_xarray()["x"], H / K)


def test_rows_with_the_same_repeated_labels_go_by_position():
    frame = pd.DataFrame({"k": [1, 2, 4], "h": [3, 5, 7]}, index=["a", "a", "b"])
    found = sm.solve(spring, **frame).to_xarray()["x"].to_series()
    pd.testing.assert_series_equal(found, frame["h"] / frame["k"], check_names=False)


@pytest.mark.parametrize(
    "k",
    [
        K[::-1],
        unnamed(K + 0 * H).stack().iloc[::-1],
        (K + 0 * H).to_series().swaplevel().sort_index(),
        (K + 0 * H).stack(point=("run", "metal")),
        (K + 0 * H).T,
    ],
)
def test_a_multiindex_meets_its_levels_in_any_form(k):
    found = sm.solve(spring, h=FIELD.to_series(), k=k).to_xarray()["x"]
    assert_same(found.unstack(), FIELD / K)


def test_an_index_lies_along_the_axis_that_it_came_from():
    table = pd.DataFrame(FIELD.values, pd.Index(K.values, name="stiffness"))
    for h, k in ((table, table.index), (table.rename_axis(None), pd.Index(K.values))):
        assert_allclose(sm.solve(spring, k=k, h=h)["x"], (FIELD / K).values)
    assert_allclose(sm.solve(spring, k=1 / table.index, h=table)["x"], (FIELD * K).values)


@pytest.mark.parametrize(
    ("k", "h", "message"),
    [
        (K, K[:2], "k and h cannot be aligned along 'metal': only k has 'Ni'"),
        (unnamed(K[1:]), unnamed(K[:2]), "only k has 'Ni', and only h has 'Fe'"),
        (K[[0, 1, 2, 0]], K, "k has 'Fe' more than once"),
        (K.variable, K[:2].variable, "'metal' has different lengths: 3 in k, 2 in h"),
        (K, unnamed(K[:2]), "h has an unnamed index with the labels 'Fe', 'Co'"),
        (pd.Series([1, 2]), pd.DataFrame(np.eye(2)), "k has an unnamed index that could be any"),
        (K[:2], FIELD.to_series(), "only h has 'Ni'"),
        (K + 0 * H, FIELD.to_series().iloc[1:], r"h has no row for \('Fe', 10\) of k"),
        (K + 0 * H, np.ones(4), r"h has no labels, and its shape \(4,\) does not fit"),
        (K.drop_indexes("metal"), K[::-1].drop_indexes("metal"), "differ in their coordinate"),
    ],
)
def test_labels_that_cannot_be_aligned_are_named(k, h, message):
    with pytest.raises(ValueError, match=message):
        sm.solve(spring, k=k, h=h)


@pytest.mark.parametrize(
    ("J", "h", "message"),
    [
        (H, np.ones(3), "h has no labels, and its shape .* could lie along several"),
        (K[::-1], np.ones(3), "h has no labels along 'metal', and could follow either T or J"),
        (K[::-1], K.variable, "h has no labels along 'metal'"),
    ],
)
def test_plain_values_are_refused_where_labels_leave_their_place_open(J, h, message):
    with pytest.raises(ValueError, match=message):
        sm.solve(magnet, T=K, J=J, h=h)


def test_initial_states_follow_their_labels():
    start = pd.Series({"down": -0.9, "up": 0.9})
    T = pd.Series({"up": 0.5, "down": 0.6})
    found = sm.solve(magnet, T=T, options=sm.Options(initial={"m": start})).to_xarray()["m"]
    assert found.sel(index="down") < 0 < found.sel(index="up")


@pytest.mark.parametrize("h", [SITES, SITES.T, SITES[::-1].to_pandas().T, unnamed(SITES).T])
def test_an_array_valued_control_keeps_its_own_axis_apart(h):
    found = sm.solve(pair, k=H[:2], h=h).to_xarray()
    assert_allclose(found["x"], [[1 / 3, 1 / 3], [3 / 5, 2 / 5]])
    assert list(found[found["h"].dims[-1]]) == ["a", "b"]


def test_own_axes_with_the_same_labels_get_one_order():
    @sm.model(x=sm.Min(shape=2), A=sm.Control(shape=(2, 2)), b=sm.Control(shape=2))
    def linear(x, A, b):
        return x @ A @ x / 2 - b @ x

    A = pd.DataFrame([[1, 2], [3, 1]], index=["u", "v"], columns=["v", "u"])
    b = pd.Series({"v": 7, "u": 4})
    assert_allclose(sm.solve(linear, A=A, b=b, options=LOCAL)["x"], [1, 2])
    with pytest.raises(ValueError, match="only A has 'u', and only b has 'w'"):
        sm.solve(linear, A=A, b=b.rename({"u": "w"}))
    with pytest.raises(ValueError, match="b has no labels along its axis of length 2"):
        sm.solve(linear, A=A, b=[4, 7])


@pytest.mark.parametrize(
    "k",
    [
        [[np.ma.array([1, 9], mask=[0, 1])]],
        (1, np.ma.masked),
        [1, pd.NA],
        pd.Series([1, None], dtype="Int64"),
        [pd.array([1, None], "Float64")],
    ],
)
def test_what_is_masked_at_any_depth_is_invalid(k):
    assert_array_equal(np.ravel(sm.solve(spring, k=k).status), [sm.Status.OK, sm.Status.INVALID])


@pytest.mark.parametrize(
    ("on_arrays", "on_labels"),
    [
        (lambda a: a[::-1], lambda x: x[::-1]),
        (lambda a: a.T, lambda x: x.T),
        (lambda a: a[1], lambda x: x[1]),
        (lambda a: a[1:2, np.array([2, 0])], lambda x: x[1:2, [2, 0]]),
        (lambda a: a[2, 0], lambda x: x[2, 0]),
    ],
)
def test_labels_follow_the_values_through_a_tree_map(on_arrays, on_labels):
    found = jax.tree.map(on_arrays, sm.solve(spring, k=K, h=H)).to_xarray()["x"]
    xr.testing.assert_allclose(found.drop_vars(["k", "h"]), on_labels(1 / K * H))


def test_labels_come_back_from_transformations_and_a_pickle():
    solution, same = sm.solve(spring, k=K, h=H), jax.jit(lambda s: s)
    for passed in (same(solution), pickle.loads(pickle.dumps(solution))):
        assert_same(passed.to_xarray()["x"], H / K)
    assert_same(same(sm.solve(spring, k=K[::-1], h=H)).to_xarray()["x"], H / K)
    _, inner = jax.grad(lambda h: (h, sm.solve(spring, k=K, h=h)), has_aux=True)(2.0)
    assert_same(inner.to_xarray()["x"], 2 / K)
    both = jax.tree.map(lambda *a: jnp.stack(a), *(sm.solve(spring, k=K, h=h) for h in (1, 2)))
    assert both.to_xarray()["x"].sel(h=2, metal="Ni") == pytest.approx(0.5)
    flat = jax.tree.map(jnp.ravel, solution).to_xarray()
    assert_allclose(flat["x"], H.sel(run=flat["run"]) / K.sel(metal=flat["metal"]))


def test_a_label_with_a_name_of_the_model_is_kept_beside_it():
    k = xr.DataArray([2.0, 4], {"k": [1, 2], "x": ("k", ["a", "b"])}, "k")
    found = sm.solve(spring, k=k).to_xarray().sel(k=4)
    assert (found["x"], found["k_label"], found["x_label"]) == (pytest.approx(0.25), 2, "b")


def test_sensitivities_align_and_make_a_dataset():
    slopes = sm.sensitivity(spring, "x", k=K[::-1], h=FIELD.T).to_xarray()
    assert_same(slopes["d_x_d_k"], -FIELD / K**2)


def test_plain_arrays_need_neither_xarray_nor_pandas(monkeypatch):
    for name in ("xarray", "pandas", "statmech_jax.core.alignment.join"):
        monkeypatch.setitem(sys.modules, name, None)
    assert_allclose(sm.solve(spring, k=[[1], [2]], h=np.ones(1))["x"], [[1], [0.5]])
    assert sm.fit(spring, {"x": [2, 1]}, free={"h": 1}, fixed={"k": [1, 2]}).converged


def test_the_levels_of_a_multiindex_stay_paired():
    rows = pd.MultiIndex.from_arrays([[1.0, 2, 4], [3.0, 2, 1]], names=["k", "h"])
    with pytest.warns(UserWarning, match="paired by position"):
        sol = sm.solve(spring, **{name: rows.get_level_values(name) for name in rows.names})
    assert_allclose(sol["x"], [3, 1, 0.25])
