"""The optimisers of optax that a fit cannot drive."""

import optax
import optax.contrib
import pytest

import statmech_jax as sm
from tests.studies.models import spring

LOOKAHEAD = optax.lookahead(optax.sgd(0.5), sync_period=2, slow_step_size=0.5)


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
        sm.fit(spring, {"x": [0.5, 1]}, free={"k": 1.0}, fixed={"h": [1, 2]}, optimizer=optimizer)
