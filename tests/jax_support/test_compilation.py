"""Our compiler options change no value."""

import jax.numpy as jnp
import numpy as np
import pytest

from statmech_jax._jax.compilation import Kernel, Optimization


@pytest.mark.optimized
@pytest.mark.parametrize("optimization", Optimization)
@pytest.mark.parametrize("arctan", [jnp.arctan, lambda x: jnp.arctan2(x, 1.0)])
def test_a_vectorised_arctangent_is_right(arctan, optimization):
    x = np.linspace(-3, 3, 4096)
    found = Kernel(lambda x: 2 * arctan(x / 2), optimization)(x)
    np.testing.assert_allclose(found, 2 * np.arctan(x / 2), rtol=1e-14)
