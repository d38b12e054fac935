"""The less usual optimisers of optax."""

import optax
import optax.contrib
import pytest

import statmech_jax as sm
from tests.studies.models import spring

LOOKAHEAD = optax.lookahead(optax.sgd(0.5), sync_period=2, slow_step_size=0.5)


def fit(optimizer):
    return sm.fit(
        spring, {"x": [0.5, 1]}, free={"k": 1.5}, fixed={"h": [1, 2]}, optimizer=optimizer
    )


def test_an_optimiser_may_hold_a_random_key():
    found = fit(optax.noisy_sgd(1.0, eta=0.01, gamma=20.0, key=0))
    assert found.converged and found.values["k"] == pytest.approx(2, rel=1e-8)


@pytest.mark.parametrize(
    "optimizer",
    [
        LOOKAHEAD,
        optax.chain(optax.clip(1.0), LOOKAHEAD),
        optax.contrib.sam(optax.sgd(0.5), optax.sgd(0.01), opaque_mode=True),
    ],
)
def test_an_optimiser_that_needs_more_than_the_loss_is_refused_by_name(optimizer):
    with pytest.raises(TypeError, match=r"optimizer must .* optax\.lookahead"):
        fit(optimizer)
