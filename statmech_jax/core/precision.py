"""Float64, which every tolerance in the package assumes."""

import os

import jax
import numpy as np

from statmech_jax._jax.devices import current

EPS = float(np.finfo(np.float64).eps)


def enable_float64() -> None:
    """Turn on float64 unless the environment has made its own choice."""
    if "JAX_ENABLE_X64" not in os.environ:
        jax.config.update("jax_enable_x64", True)


def require_float64() -> None:
    """Refuse to compute in float32, or on a device that has nothing better."""
    if (platform := current().platform) not in ("cpu", "gpu"):
        raise RuntimeError(
            f"statmech_jax needs float64, which JAX's {platform} devices lack. Set "
            "JAX_PLATFORMS=cpu, or call it within `with jax.default_device('cpu'):`."
        )
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise RuntimeError(
            "statmech_jax needs float64, but JAX has it turned off. Unset JAX_ENABLE_X64, "
            "or call jax.config.update('jax_enable_x64', True)."
        )
