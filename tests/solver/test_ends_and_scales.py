"""States at unusual scales, free energies without a bound, and the error of each variable."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import statmech_jax as sm

slow = pytest.mark.slow
UNBOUNDED = sm.Status.UNBOUNDED
K = np.geomspace(1e9, 1e81, 25)


@pytest.mark.parametrize(
    ("update", "exact"),
    [
        (lambda x, K: (1 - x) / K, 1 / (1 + K)),
        (lambda x, K: jnp.sqrt(x / K), 1 / K),
        (lambda x, K: jnp.exp(-K * x) / K, special.lambertw(1).real / K),
    ],
)
def test_a_tiny_fixed_point_is_no_end(update, exact):
    solution = sm.solve(sm.equations(x=sm.Unknown(0, 1))(lambda x, K: {"x": update(x, K)}), K=K)
    assert_array_equal(solution.status, sm.Status.OK)
    assert_allclose(solution["x"], exact, rtol=1e-10)


@pytest.mark.parametrize(("domain", "c"), [((0, 1), 2), ((0,), 2), ((0, 1), 5)])
def test_the_partner_of_a_tiny_unknown_keeps_its_value(domain, c):
    @sm.equations(a=sm.Unknown(*domain), b=sm.Unknown(*domain))
    def pair(a, b, K):
        return {"a": 1 / (1 + c * K * b), "b": 1 / (1 + K * a)}

    linear = (c - 1) * K - 1
    b = (linear + np.sqrt(linear**2 + 4 * c * K)) / (2 * c * K)
    solution = sm.solve(pair, K=K)
    assert solution.converged.all()
    assert_allclose([solution["a"], solution["b"]], [1 / (1 + c * K * b), b], rtol=1e-10)


@pytest.mark.filterwarnings("ignore::statmech_jax.ConvergenceWarning")
def test_an_end_from_which_the_steps_lead_away_is_not_converged():
    @sm.equations(x=sm.Unknown(0, 1), y=sm.Unknown(0, 1))
    def pair(x, y, K):
        return {"x": (1 - x) * y / K, "y": (1 + K * x) / 3}

    solution = sm.solve(pair, K=np.geomspace(1e16, 1e80, 33))
    assert solution.converged.mean() > 0.9
    assert_allclose(solution["y"][solution.converged], 0.5, rtol=1e-10)


WELL = lambda x: 4 * (x - 0.5) ** 2
WITHOUT_BOUND = {
    "logarithm": (sm.Min(0, 1), lambda x, c: c * jnp.log(x) + WELL(x), 0, -np.inf),
    "pole": (sm.Max(0, 1), lambda x, c: c / (1 - x) / 10 - WELL(x), 1, np.inf),
    "infinity": (sm.Min(), lambda x, c: WELL(x) + c * x**3, -np.inf, -np.inf),
}


@pytest.mark.parametrize("name", WITHOUT_BOUND)
def test_a_free_energy_without_a_bound_beats_every_local_extremum(name):
    domain, f, end, limit = WITHOUT_BOUND[name]
    model = sm.model(x=domain, y=type(domain)())(
        lambda x, y, c: (f(x, c) + domain.sense * (y - jnp.tanh(x)) ** 2, {"twice": 2 * x})
    )
    with pytest.warns(sm.ConvergenceWarning, match="2 of 3 points are UNBOUNDED"):
        solution = sm.solve(model, c=[0.1, 1e-3, 0.0])
    assert_array_equal(solution.status, [UNBOUNDED, UNBOUNDED, sm.Status.OK])
    assert_array_equal(solution.converged, [False, False, True])
    assert_allclose(solution.free_energy, [limit, limit, 0], atol=1e-15)
    assert_allclose(solution["twice"], [2 * end, 2 * end, 1], rtol=1e-10)
    assert_allclose(solution["y"], np.tanh([end, end, 0.5]), atol=1e-9)

    with pytest.warns(sm.ConvergenceWarning, match="UNBOUNDED"):
        first, metastable, *_ = sm.states(model, c=0.1)
    assert (first.status, first["x"], first.free_energy) == (UNBOUNDED, end, limit)
    local = sm.solve(model, c=0.1, options=sm.Options(initial={"x": 0.5}))
    assert metastable.stable and metastable["x"] == pytest.approx(local["x"].item(), rel=1e-10)


@slow
def test_it_does_so_under_jit_and_spoils_no_other_derivative():
    domain, f, *_ = WITHOUT_BOUND["logarithm"]
    model = sm.model(x=domain)(f)

    def total(c):
        solution = sm.solve(model, c=c)
        return jnp.where(solution.converged, solution["x"], 0).sum(), solution.status

    slopes, status = jax.jit(jax.grad(total, has_aux=True))(np.array([0.1, -0.5]))
    assert_array_equal(status, [UNBOUNDED, sm.Status.OK])
    assert_allclose(slopes, [0, -1 / np.sqrt(32)], rtol=1e-10)


@pytest.mark.parametrize(
    ("f", "exact"),
    [(lambda x: jnp.log(x + 1e-20), 0), (lambda x: jnp.log(x) + 1e-30 / x, 1e-30)],
)
def test_a_logarithm_that_ends_beyond_the_search_bound_has_a_state(f, exact):
    solution = sm.solve(sm.model(x=sm.Min(0, 1))(lambda x: f(x) / 10 + WELL(x)))
    assert solution.converged
    assert_allclose(solution["x"], exact, rtol=1e-10)


def test_an_inner_variable_that_runs_away_only_rules_out_its_outer_values():
    @sm.model(m=sm.Min(), field=sm.Max())
    def conjugate(m, field):
        return -(m**2) / 2 + m * field - sm.special.log2cosh(2 * field) / 2

    solution = sm.solve(conjugate)
    assert solution.converged and solution["m"] == pytest.approx(0.9575040240772688, rel=1e-10)


@sm.model(E=sm.Min(0, lambda rho: rho), r=sm.Max(0))
def noiseless_sensing(E, r, alpha, rho):
    slab = jnp.log(rho) - jnp.log1p(r) / 2
    log_z = lambda k: sm.expect(lambda z: jnp.logaddexp(jnp.log1p(-rho), slab + k * z**2 / 2))
    psi = (1 - rho) * log_z(r / (1 + r)) + rho * log_z(r)
    return r * (rho - E) / 2 - psi + alpha / 2 * jnp.log(E)


def test_noiseless_compressed_sensing_is_perfect_from_alpha_equal_to_rho():
    with pytest.warns(sm.ConvergenceWarning, match="UNBOUNDED"):
        solution = sm.solve(noiseless_sensing, alpha=[0.3, 0.39, 0.41, 0.55, 0.7], rho=0.4)
    assert_array_equal(solution.status, [0, 0, UNBOUNDED, UNBOUNDED, UNBOUNDED])
    assert_array_equal([solution["E"][2:], solution["r"][2:]], [[0] * 3, [np.inf] * 3])


@slow
@pytest.mark.parametrize(
    ("rho", "limits", "spinodal"),
    [(0.4, (0.2, 0.8), 0.5892460011308949), (0.1, (0.05, 0.3), 0.20755907868011275)],
)
def test_branches_gives_its_two_thresholds(rho, limits, spinodal):
    with pytest.warns(sm.ConvergenceWarning, match="UNBOUNDED for alpha"):
        diagram = sm.branches(noiseless_sensing, "alpha", limits, rho=rho)
    takeover, end = diagram.transitions
    assert (takeover.kind, end.kind) == ("first_order", "spinodal")
    assert abs(takeover.value - rho) <= takeover.error <= rho / 100
    assert end.value == pytest.approx(spinodal, abs=1e-7)
    assert takeover.states[0].converged and takeover.states[1].status == UNBOUNDED


@slow
def test_branches_finds_the_transition_of_the_binary_teacher_as_printed():
    @sm.model(R=sm.Min(0, 1), Rh=sm.Max(0))
    def teacher(R, Rh, alpha):
        site = sm.expect(sm.special.log2cosh, mean=Rh, var=Rh)
        labels = sm.expect(lambda u: sm.special.xlogx(sm.special.tail(u)), var=R / (1 - R))
        return Rh * (1 + R) / 2 - site - 2 * alpha * labels

    crossing, spinodal = sm.branches(teacher, "alpha", (0.5, 2)).transitions
    assert (crossing.kind, spinodal.kind) == ("first_order", "spinodal")
    assert_allclose([crossing.value, spinodal.value], [1.24468398985, 1.49263181823], rtol=1e-9)


def test_in_a_diagram_no_state_is_the_equilibrium_where_f_is_unbounded():
    model = sm.model(x=sm.Min(0, 1))(lambda x, c: jnp.log(x) * (c - 0.3) + WELL(x))
    with pytest.warns(sm.ConvergenceWarning, match="UNBOUNDED for c"):
        diagram = sm.branches(model, "c", (0, 1))
    takeover, end = diagram.transitions
    assert abs(takeover.value - 0.3) <= takeover.error and end.value == pytest.approx(0.8)
    assert takeover.jump["x"] == pytest.approx(-0.5, abs=1e-3)
    for branch in diagram.branches:
        held = branch["c"][branch.equilibrium]
        assert (held > 0.3).all() if (branch.status == UNBOUNDED).all() else (held < 0.301).all()
    with pytest.raises(ValueError, match="no state to follow"):
        takeover.at()


@pytest.mark.parametrize(("size", "power"), [(4, 2), (3, 4), (6, 2)])
def test_a_narrow_valley_far_out_is_no_flat_direction(size, power):
    def squares(x):
        j = np.arange(1, size + 1)
        S = (j * (x - 1)).sum()
        return ((x - 1 + j * S * (1 + 2 * S**power)) ** 2).sum()

    solution = sm.solve(sm.model(x=sm.Min(shape=size))(squares))
    assert solution.status == sm.Status.OK
    assert_allclose(solution["x"], 1, rtol=1e-10)


@pytest.mark.parametrize(("turns", "domain"), [(10, sm.Min()), (-300, sm.Min()), (7, sm.Max(0))])
def test_a_local_solve_stays_in_its_well(turns, domain):
    model = sm.model(x=domain)(lambda x: -domain.sense * jnp.cos(x))
    centre = 2 * np.pi * turns
    solution = sm.solve(model, options=sm.Options(initial={"x": centre + np.linspace(-3, 3, 61)}))
    assert_allclose(solution["x"], centre, rtol=1e-10)


@pytest.mark.parametrize("domain", [(), (-1, 1), (-2, 2)])
def test_mirror_images_tie_though_the_terms_of_f_cancel(domain):
    @sm.model(m=sm.Min(*domain))
    def landau(m, T):
        return T**2 * m**2 / 2 - 6.6 * T * m**2 / 2 + 10.89001 * m**2 / 2 - m**4 / 400 + m**6 / 6

    assert (sm.solve(landau, T=np.linspace(3.298, 3.302, 200))["m"] > 0).all()


def test_each_order_parameter_has_its_own_error():
    @sm.model(small=sm.Min(0), large=sm.Min(0, shape=2))
    def scales(small, large, c):
        return (jnp.log(small / c) ** 2 + (jnp.log(large * c) ** 2).sum()), {"sum": large.sum()}

    c = np.array([1e-6, 3e-7, 7e-8])
    solution = pickle.loads(pickle.dumps(sm.solve(scales, c=c)))
    errors = solution.errors
    assert {name: e.shape for name, e in errors.items()} == {"small": (3,), "large": (3, 2)}
    assert (abs(solution["small"] - c) <= errors["small"]).all()
    assert (errors["small"] < 1e-12 * c).all()
    assert_array_equal(solution.error, errors["large"].max(1))


def test_branches_and_averages_have_such_errors_too():
    branch = sm.branches(sm.classics.curie_weiss(), "T", (0.5, 2)).branches[0]
    assert_array_equal(branch.errors["m"], branch.error)
    solution = sm.solve(sm.classics.sk(), T=[0.5, 0.8], h=0.1)
    assert_array_equal(np.maximum(*solution.errors.values()), solution.error)


MODES = [
    pytest.param(jax.grad, id="grad"),
    pytest.param(lambda f: jax.jit(jax.grad(f)), id="jit", marks=slow),
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("end", "power"), [(1, 0.1), (1, 0.3), (0, 0.1)])
def test_derivatives_on_a_steep_end_are_those_of_the_end(mode, end, power):
    @sm.model(q=sm.Min(0, 1))
    def cusp(q, a):
        distance = 1 - q if end else q
        return distance + a * distance**power, {"term": a + a * distance**power}

    assert mode(lambda a: sm.solve(cusp, a=a).free_energy)(2.0) == pytest.approx(0, abs=1e-14)
    assert mode(lambda a: sm.solve(cusp, a=a)["term"])(2.0) == pytest.approx(1, abs=1e-14)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("scale", [1e-5, 1e-7, 1e-9])
def test_the_response_at_an_end_holds_on_a_small_scale(mode, scale):
    model = sm.model(x=sm.Min(0))(lambda x, h: x**2 / 2 + x**3 / (3 * scale) - h * x)
    assert mode(lambda h: sm.solve(model, h=h)["x"])(0.0) == pytest.approx(1, rel=1e-10)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("alpha", [1.5, 3.0, 10.0])
def test_an_overlap_responds_though_its_conjugate_is_infinite(mode, alpha):
    @sm.equations(q=sm.Unknown(0, 1), qh=sm.Unknown(0))
    def channel(q, qh, noise):
        return {"q": qh / (1 + qh), "qh": alpha / (noise + 1 - q)}

    slope = mode(lambda noise: sm.solve(channel, noise=noise)["q"])(0.0)
    assert sm.solve(channel, noise=0.0)["qh"] == np.inf
    assert slope == pytest.approx(-1 / (alpha - 1), rel=1e-4)  # qh / (1 + qh) cancels


def test_a_conjugate_is_infinite_though_it_passes_its_own_search_bound_first():
    @sm.equations(q=sm.Unknown(0, 1), qh=sm.Unknown(0))
    def channel(q, qh, alpha):
        return {"q": qh / (1 + qh), "qh": alpha / (1 - q)}

    solution = sm.solve(channel, alpha=[300, 1e3])
    assert_array_equal([solution["q"], solution["qh"]], [[1, 1], [np.inf, np.inf]])
    assert np.isnan(jax.grad(lambda alpha: sm.solve(channel, alpha=alpha)["q"])(300.0))


def test_a_conjugate_on_its_own_bound_is_no_sign_of_an_unbounded_f():
    @sm.model(q=sm.Max(0, 1), r=sm.Min(0))
    def spiked(q, r, snr):
        return snr * q**2 / 4 - r * q / 2 + (r - jnp.log1p(r)) / 2

    assert_array_equal(sm.solve(spiked, snr=np.linspace(0.1, 0.95, 18)).status, sm.Status.BOUNDARY)


@pytest.mark.filterwarnings("ignore::statmech_jax.ConvergenceWarning")
def test_rounding_at_an_end_is_none_either():
    @sm.model(p=sm.Min(0, lambda top: top))
    def per_chain(p, top):
        return (top - p) * jnp.log(1 - p / top) / p + 1 - 0.8 * p / top

    solution = sm.solve(per_chain, top=np.linspace(0.3, 3, 200))
    assert not (solution.status == UNBOUNDED).any()
    assert solution["p"][-1] / 3 == pytest.approx(0.528912, abs=1e-6)


def test_nor_is_an_inner_extremum_that_is_only_local():
    @sm.model(beta=sm.Max(0), m=sm.Min(-1, 1))
    def microcanonical(beta, m, e):
        entropy = -sm.special.xlogx((1 + m) / 2) - sm.special.xlogx((1 - m) / 2)
        return beta * (-(m**2) / 2 - 0.2 * m - e) - entropy

    e = np.array([-0.6, -0.5, -0.4])
    solution = sm.solve(microcanonical, e=e)
    assert solution.converged.all()
    assert_allclose(solution["m"], np.sqrt(0.04 - 2 * e) - 0.2, rtol=1e-10)


def test_only_what_follows_the_runaway_goes_to_an_end():
    @sm.model(x=sm.Min(0), far=sm.Min(), follower=sm.Min(0))
    def runaway(x, far, follower):
        return -jnp.log(x) + (far - 1e5) ** 2 + (follower - jnp.log1p(x)) ** 2

    with pytest.warns(sm.ConvergenceWarning, match="UNBOUNDED"):
        solution = sm.solve(runaway)
    assert_allclose([solution[n] for n in ("x", "far", "follower")], [np.inf, 1e5, np.inf])


@pytest.mark.parametrize("width", [1e-12, 1e-15])
def test_a_steep_wall_is_no_flat_minimum(width):
    model = sm.model(x=sm.Min())(lambda x, L: ((x / L) ** 2 - 1) ** 2 - 0.1 * x / L + x**2 / 2)
    with pytest.warns(sm.ConvergenceWarning):
        assert not sm.solve(model, L=width).converged


def test_a_local_solve_still_follows_a_curved_valley():
    hat = sm.model(x=sm.Min(), y=sm.Min())(lambda x, y: 100 * (x**2 + y**2 - 1) ** 2 - x / 10)
    x, y = 1.5 * np.random.default_rng(1).normal(size=(2, 50))
    solution = sm.solve(hat, options=sm.Options(initial={"x": x, "y": y}))
    assert solution.converged.all() and (solution["x"] > 1).all()
