"""The way in. What needs xarray is imported only once an argument has labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from statmech_jax.core.controls import as_float, loaded
from statmech_jax.core.labels import Aligned, Argument, Convert, is_labelled
from statmech_jax.core.memory import require_memory


def align(arguments: Mapping[str, Argument], convert: Convert = as_float) -> Aligned:
    """The arguments in one order of axes and labels. Their keys name them in errors."""
    # A view that is broadcast over a grid takes no memory until it is copied here.
    copies = sum(_bytes_to_align(argument.value) for argument in arguments.values())
    require_memory(copies, "Copies of the arguments")
    if any(is_labelled(argument.value) for argument in arguments.values()):
        from statmech_jax.core.alignment.join import join

        return join(arguments, convert)
    return Aligned({key: convert(key, a.value) for key, a in arguments.items()}, {}, None)


def _bytes_to_align(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return 0 if value.dtype == np.float64 else 8 * value.size
    # Labelled values are numbered, and then follow their numbers.
    return 16 * value.size if isinstance(value, loaded("xarray", "DataArray", "Variable")) else 0
