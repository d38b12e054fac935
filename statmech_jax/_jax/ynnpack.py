"""Keep float64 sums away from YNNPACK, a library for CPUs that gets some of them wrong.

XLA fuses a sum with the operations before it, and hands them to that library. In JAX 0.10.2, the
sum of squares of a transposed array is then wrong from row 16,384 on (jax-ml/jax#39103).

A compiler option prevents it, but JAX has no public way to set one for a caller's `jit`, and it
reads `XLA_FLAGS` only once, perhaps before we are imported. So the option is added where JAX calls
the compiler. That function is private, and is touched only in past releases, which cannot change.
"""

from functools import wraps
from typing import Any

import jax

AFFECTED = jax.__version_info__ < (0, 12)
NO_LIBRARY_SUMS = (
    {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    if AFFECTED
    else {}
)
"""The compiler option that leaves the library its matrix products, and nothing else."""


def avoid_library_sums() -> None:
    """From now on, compile each CPU program that holds a float64 array with `NO_LIBRARY_SUMS`.

    All of ours do. Other programs keep the library, whose large sums are several times faster, and
    so does a `jit` that asks for it in its own `compiler_options`.
    """
    if not AFFECTED:
        return
    from jax._src import compiler

    compile_program = compiler.compile_or_get_cached

    @wraps(compile_program)
    def compile_safely(
        backend: Any, program: Any, devices: Any, options: Any, *args: Any, **kwargs: Any
    ) -> Any:
        given = dict(options.env_option_overrides)
        is_open = backend.platform == "cpu" and NO_LIBRARY_SUMS.keys().isdisjoint(given)
        if is_open and _holds_float64_array(program):
            options.env_option_overrides = list((given | NO_LIBRARY_SUMS).items())
        return compile_program(backend, program, devices, options, *args, **kwargs)

    compiler.compile_or_get_cached = compile_safely


def _holds_float64_array(program: Any) -> bool:
    """Whether an MLIR module has a type such as `tensor<3xf64>`. A Python float is none."""
    return "xf64>" in program.operation.get_asm(large_elements_limit=1)
