"""Rates that change abruptly: short pulses, barriers, and the derivatives through a jump."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import statmech_jax as sm
from tests.paths.models import TIMES, assert_covered

PULSES = {
    "bell": lambda t, w: jnp.exp(-((t / w) ** 2)) / np.pi**0.5,
    "box": lambda t, w: jnp.where((t > 0) & (t < w), 1.0, 0.0),
    "two steps": lambda t, w: (jnp.tanh(t / w) - jnp.tanh(t / w - 1)) / 2,
    "every 100": lambda t, w: 1.0 * (t % 100 < w),
}


def test_no_pulse_is_too_short():
    @sm.dynamics(x=sm.Unknown(shape=len(PULSES)))
    def kicked(x, t, at, w):
        """The pulses come one by one, so that none leads the steps to another."""
        kicks = [pulse(t - at - k, w) for k, pulse in enumerate(PULSES.values())]
        return {"x": jnp.cos(t) + jnp.stack(kicks) / w**0.5}

    at, w = np.random.default_rng(0).uniform(1, 9, 8), np.geomspace(1e-6, 1e-2, 8)
    path = sm.evolve(kicked, 14, {"x": 1}, at=at, w=w)
    assert path.converged.all()
    assert_allclose(path["x"], np.tile(1 + np.sin(14) + w[:, None] ** 0.5, 4), rtol=1e-8)


@sm.dynamics(x=sm.Unknown())
def switched(x, t, a, b, when, level):
    """Growth at the rate a, and at the rate b after a time or above a level."""
    return {"x": jnp.where((t < when) & (x < level), a, b) * x}


def grown(p):
    a, b, when, level = p
    return sm.evolve(switched, 3.0, {"x": 1.0}, a=a, b=b, when=when, level=level)["x"]


def exactly_grown(p):
    a, b, when, level = p
    t = jnp.minimum(when, jnp.log(level) / a)
    return jnp.exp(a * t + b * (3 - t))


@pytest.mark.parametrize("derivative", [jax.jacrev, jax.hessian])
def test_derivatives_follow_a_jump_that_moves(derivative):
    for p in jnp.array([[0.8, 0.3, 1.1, 9.0], [0.8, 0.3, 2.5, 2.0]]):
        assert_allclose(derivative(grown)(p), derivative(exactly_grown)(p), rtol=1e-6, atol=1e-7)


def test_the_second_derivative_follows_a_kink_that_moves():
    ramp = sm.dynamics(x=sm.Unknown())(lambda x, t, on: {"x": jnp.maximum(t - on, 0)})
    height = lambda on: sm.evolve(ramp, 3.0, {"x": 0.0}, on=on)["x"]
    assert_allclose(jax.hessian(height)(1.3), 1, rtol=1e-7)


OBSTACLES = {
    "bell": lambda x: 4 * x * jnp.exp(-(x**2)),
    "Lorentzian": lambda x: 32 * x / (1 + x**2) ** 5,
    "soft sphere": lambda x: 4 * jnp.sign(x) * jnp.maximum(1 - abs(x), 0),
    "table": lambda x: jnp.interp(x, np.arange(-2.0, 3), np.array([0.0, -2, 0, 2, 0])),
}


@pytest.mark.parametrize("force", OBSTACLES.values(), ids=OBSTACLES)
def test_a_particle_from_afar_is_thrown_back_by_a_barrier(force):
    model = sm.dynamics(x=sm.Unknown(), v=sm.Unknown())(lambda x, v: {"x": v, "v": force(x)})
    path = sm.evolve(model, 900, {"x": -np.geomspace(50, 400, 8), "v": 1})
    assert path.converged.all()
    assert_allclose(path["v"], -1, rtol=1e-7)


bell = OBSTACLES["bell"]


def in_turns(turn, start):
    return lax.scan(lambda carry, row: (turn(carry, row), None), start, jnp.array([0.5, 0.5]))[0]


HIDDEN = {
    "in a large array": lambda x: bell(x + np.zeros(100)).mean(),
    "in a scan": lambda x: in_turns(lambda total, w: total + w * bell(x), 0.0),
    "in an iteration": lambda x: in_turns(lambda y, w: bell(y) / w, x),
    "behind a scan": lambda x: 4 * x * jnp.exp(-in_turns(lambda total, w: total + w * x * x, 0.0)),
    "in a while": lambda x: lax.while_loop(
        lambda now: now[0] < 2, lambda now: (now[0] + 1, now[1] + now[0] * bell(x)), (0, 0.0)
    )[1],
    "behind a solve": lambda x: bell(jnp.linalg.solve(np.eye(2) + 1, jnp.array([2 * x, x]))[0]),
    "in a complex pole": lambda x: 32 * x * abs((x + 1j) ** -20),
    "made of kinks": lambda x: -4 * jnp.maximum(0, jnp.minimum(1 + x, 1 - x)),
    "at a pole": lambda x: x**-13,
}
AVERAGED = {
    "closed over": lambda x: sm.expect(lambda z: z**2 * bell(x)),
    "in the field": lambda x: sm.expect(bell, mean=x, var=0.1, rule=sm.GaussHermite(30)),
}


@pytest.mark.parametrize("forces", [HIDDEN, AVERAGED], ids=["formulas", "averages"])
def test_so_is_an_entry_of_a_matrix_wherever_the_barrier_is_written(forces):
    places = 2000 * np.arange(len(forces))

    @sm.dynamics(Q=sm.Unknown(matrix=2), v=sm.Unknown())
    def thrown(Q, v):
        pushes = (force(Q[0, 0] - at) for force, at in zip(forces.values(), places, strict=True))
        return {"Q": v * np.eye(2), "v": sum(pushes)}

    starts = places[:, None] - np.geomspace(50, 400, 4)
    path = sm.evolve(thrown, 900, {"Q": starts[..., None, None] * np.eye(2), "v": 1})
    is_right = path.converged & (abs(path["v"] + 1) < 1e-7)
    assert [name for name, right in zip(forces, is_right, strict=True) if not right.all()] == []


def test_until_sees_a_narrow_peak_of_its_result():
    model = sm.dynamics(x=sm.Unknown())(lambda x: {"x": 1.0, "near": jnp.exp(-(x**2))})
    far = np.geomspace(50, 400, 8)
    found = sm.evolve(model, 900, {"x": -far}, until={"near": np.exp(-1)})
    assert_allclose(found["t"], far - 1, rtol=1e-8)


def test_neither_an_iteration_nor_eigenvectors_shorten_the_steps():
    spin = np.array([[0, 1, 2], [-1, 0, 1], [-2, -1, 0]])

    @sm.dynamics(Q=sm.Unknown(0, matrix=3))
    def grows(Q):
        values, vectors = jnp.linalg.eigh(Q)
        newton = lambda _, y: y - (jnp.sinh(y) - values) / jnp.cosh(y)
        roots = jnp.sqrt(jnp.sinh(lax.fori_loop(0, 40, newton, jnp.log(2 * values))))
        return {"Q": spin @ Q - Q @ spin + vectors * roots @ vectors.T}

    path = sm.evolve(grows, 4, {"Q": np.diag([1, 4, 9])}, options=sm.Options(max_steps=100))
    assert_allclose(np.linalg.eigvalsh(path["Q"]), [9, 16, 25], rtol=1e-8)


def test_a_pulse_in_the_state_that_is_narrower_than_the_tolerance_is_not_passed_unseen():
    @sm.dynamics(x=sm.Unknown(), y=sm.Unknown())
    def kicked(x, y, at):
        return {"x": 1.0, "y": 1e6 * PULSES["bell"](x - at, 1e-10)}

    path = sm.evolve(kicked, 2, {"x": 0, "y": 1}, at=np.linspace(0.9, 1.3, 8))
    assert_covered(path, "y", 1 + 1e-4)


def test_a_schedule_that_cannot_be_watched_is_warned_of():
    drive = lambda t: jax.pure_callback(np.cos, t, t, vmap_method="expand_dims")
    model = sm.dynamics(x=sm.Unknown())(lambda x, t: {"x": drive(t)})
    with pytest.warns(sm.ConvergenceWarning, match="callback"):
        assert_allclose(sm.evolve(model, 1, {"x": 0})["x"], np.sin(1), rtol=1e-8)


def test_the_error_covers_the_path_beyond_a_jump():
    rng = np.random.default_rng(0)
    (a, b), when = 10 ** rng.uniform(-2, 0, (2, 192, 1)), rng.uniform(1, 9, (192, 1))
    controls = {"a": a[:, 0], "b": b[:, 0], "when": 99, "level": np.exp(a * when)[:, 0]}
    path = sm.evolve(switched, TIMES, {"x": 1}, **controls)
    assert path.converged.all()
    assert_covered(path, "x", np.exp(a * TIMES + (b - a) * np.maximum(TIMES - when, 0)))


def test_and_under_implicit_steps():
    @sm.dynamics(x=sm.Unknown(), y=sm.Unknown())
    def followed(x, y, level):
        return {"x": jnp.where(x < level, 0.1, 3.0), "y": 1e6 * (x - y)}

    level = np.linspace(0.1, 1.2, 64)[:, None]
    path = sm.evolve(followed, TIMES, {"x": 0, "y": 0}, level=level[:, 0])
    assert path.converged.all()
    assert_covered(path, "x", TIMES / 10 + 2.9 * np.maximum(TIMES - 10 * level, 0))


def test_and_beyond_many_jumps():
    ball = sm.dynamics(x=sm.Unknown(), v=sm.Unknown())(lambda x, v: {"x": v, "v": -jnp.sign(x)})
    height = np.linspace(0.1, 2, 8)[:, None]
    path = sm.evolve(ball, TIMES, {"x": height[:, 0], "v": 0})
    flight = np.sqrt(8 * height)
    crossings = np.round(TIMES / flight)
    side, t = (-1) ** crossings, TIMES - crossings * flight
    assert path.converged.all()
    assert_covered(path, "x", side * (height - t**2 / 2))
    assert_covered(path, "v", -side * t)


def test_a_narrow_stretch_of_another_speed_counts():
    model = sm.dynamics(x=sm.Unknown())(lambda x, a: {"x": 1 - ((x > a) & (x < a + 0.2)) / 2})
    assert_allclose(sm.evolve(model, 10, {"x": 0}, a=[2, 3, 5])["x"], 9.8, rtol=1e-8)


def test_a_guard_against_nan_or_a_zero_is_no_pulse():
    @sm.dynamics(x=sm.Unknown())
    def guarded(x, t):
        return {"x": jnp.where(t == 1, 1, jnp.nan_to_num(t / 2 - x) + 0.5)}

    path = sm.evolve(guarded, 3, {"x": 0}, options=sm.Options(max_steps=300))
    assert path.converged and abs(path["x"] - 1.5) < 1e-8


def test_units_that_move_in_step_do_not_shorten_the_steps():
    @sm.dynamics(x=sm.Unknown(), y=sm.Unknown())
    def locked(x, y):
        return {"x": 1 + jnp.tanh(1e6 * (y - x)) / 1e7, "y": 1.0}

    path = sm.evolve(locked, 100, {"x": 0, "y": 0}, options=sm.Options(max_steps=300))
    assert path.converged and abs(path["x"] - 100) < 1e-8


def test_a_short_pulse_in_a_table_is_found():
    @sm.dynamics(x=sm.Unknown(shape=2))
    def fed(x, t, at):
        triangle = jnp.interp(t, at + np.array([-0.1, 0, 0.1]), np.array([0.0, 10, 0]))
        return {"x": jnp.stack([triangle, jnp.eye(500)[377, (t / 2).astype(int)]])}

    path = sm.evolve(fed, 999, {"x": 0}, at=np.linspace(100, 900, 8))
    assert_allclose(path["x"], np.tile([1, 2], (8, 1)), rtol=1e-7)


def test_jumps_that_coincide_have_each_their_own_derivative():
    @sm.dynamics(x=sm.Unknown())
    def treated(x, t, a, b):
        return {"x": (1 - 0.3 * (t > a) - 0.5 * (t > b)) * x}

    slopes = jax.grad(lambda p: jnp.log(sm.evolve(treated, 3, {"x": 1}, a=p[0], b=p[1])["x"]))
    for later in (0, 1e-10, 1e-3):
        assert_allclose(slopes(jnp.array([1.0, 1 + later])), [0.3, 0.5], rtol=1e-7)


def test_so_have_units_that_are_alike_and_a_third_delay_is_nan():
    @sm.dynamics(x=sm.Unknown(shape=3))
    def units(x, spread):
        return {"x": jnp.where(x < 1 + spread * np.arange(3), 1.0, 0.5)}

    final = lambda x, spread: sm.evolve(units, 2, {"x": x}, spread=spread)["x"]
    in_x, in_spread = jax.jacfwd(final, (0, 1))(jnp.zeros(3), 0.0)
    assert_allclose(in_x, np.eye(3) / 2, atol=1e-8)
    assert np.isnan(in_spread).all()


@pytest.mark.parametrize("beyond", [0.1, 3.0])
def test_an_event_at_a_jump_has_the_derivative_of_the_path_before_it(beyond):
    @sm.dynamics(v=sm.Unknown())
    def neuron(v, drive):
        return {"v": jnp.where(v < 1, 1, beyond) * (drive - v)}

    drive = jnp.linspace(1.5, 4, 6)
    times = lambda shift: sm.evolve(neuron, 20, {"v": 0}, drive=drive + shift, until={"v": 1})["t"]
    assert_allclose(jax.jacfwd(times)(0.0), -1 / (drive * (drive - 1)), rtol=1e-6)


@pytest.mark.parametrize("is_on", [jnp.less, jnp.less_equal, lambda t, end: end > t])
def test_so_has_a_protocol_that_is_followed_to_its_end(is_on):
    model = sm.dynamics(x=sm.Unknown())(lambda x, t, end: {"x": is_on(t, end) - x})
    slope = jax.grad(lambda end: sm.evolve(model, end, {"x": 0}, end=end)["x"])(1.0)
    assert_allclose(slope, np.exp(-1), rtol=1e-7)
