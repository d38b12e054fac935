"""Compiled code that every model with the same program shares."""

import gc
import hashlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from statmech_jax._jax.arrays import Scalar
from statmech_jax._jax.blocks import cores
from statmech_jax._jax.devices import on_accelerator, on_host
from statmech_jax._jax.ynnpack import NO_LIBRARY_SUMS

VECTOR_BITS = 512  # where a CPU has them; XLA's default leaves half of such a register idle
PROGRAMS_KEPT = 256  # executables that outlive their models, for a model that is defined again
SEARCHES_KEPT = 24  # each maps a thousand regions of memory, and Linux allows a process 65,530

# JAX traces a derivative rule once, and fails if two threads ask for it at the same time.
_tracing = threading.RLock()

rereading = jax.make_user_context(None)
"""Part of the key of JAX's caches: under a new value, a jitted helper reads its globals again."""


class Optimization(IntEnum):
    """How hard XLA works on a kernel for a CPU. The values are LLVM's levels."""

    NONE = 0
    """For a formula on a small job: half the time to compile, and the run hardly counts."""
    SOME = 1
    """For an average on a small job, whose loop over the nodes must be vectorised."""
    FULL = 3


def compiler_options(optimization: Optimization) -> dict[str, object]:
    """XLA's options. Those for a CPU mean nothing on another device."""
    # The cores share whole calls, which is faster than sharing each kernel.
    options: dict[str, object] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    options |= NO_LIBRARY_SUMS | {"xla_cpu_prefer_vector_width": VECTOR_BITS}
    if optimization < Optimization.FULL and not on_accelerator():
        options["xla_cpu_parallel_codegen_split_count"] = cores()  # each part costs time to set up
        if not jax.config.values["jax_disable_most_optimizations"]:
            options["xla_backend_optimization_level"] = int(optimization)
        if jax.__version_info__ < (0, 11):
            options["xla_cpu_use_fusion_emitters"] = False
    return options


@contextmanager
def without_collections() -> Iterator[None]:
    """A block for tracing, a fifth of whose time Python would spend in looking for garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Lowered(NamedTuple):
    """A program as XLA gets it.

    Attributes:
        digest: A hash of its text.
        is_complete: Whether that text says all. It shows neither what a callback calls, nor
            constants that JAX passes on its own.
    """

    program: jax.stages.Lowered
    digest: bytes
    is_complete: bool
    has_arctan: bool


@without_collections()
def lower(function: Callable[..., PyTree], examples: Sequence[PyTree]) -> Lowered:
    """`function`, for arguments with the shapes and types of `examples`."""
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), examples)
    program = jax.jit(function, keep_unused=True).lower(*shapes)
    text = program.as_text()
    inputs = text.partition("@main(")[2].partition("\n")[0].count("%arg")
    is_complete = "callback" not in text and inputs == len(jax.tree.leaves(shapes))
    return Lowered(program, hashlib.sha256(text.encode()).digest(), is_complete, ".atan" in text)


class Kernel:
    """Like `jax.jit(function)`, for concrete arguments, with two differences.

    It runs at once even while a transformation is under way. And it looks its code up by the
    lowered program, so a function that is traced again to the same program compiles nothing.

    One that is not fully optimised serves a small job, and runs on the host: an accelerator would
    take longer to fetch its arguments.
    """

    def __init__(self, function: Callable[..., PyTree], optimization: Optimization) -> None:
        self.function, self.optimization = function, optimization
        self._executables: dict[Hashable, tuple[Callable[..., list[jax.Array]], PyTree]] = {}
        self._lock = threading.Lock()

    def __call__(self, *arguments: PyTree) -> PyTree:
        with nullcontext() if self.optimization == Optimization.FULL else on_host():
            return self._run(*jax.tree.flatten(arguments))

    def _run(self, leaves: list[Scalar], tree: PyTree) -> PyTree:
        key = tree, jax.default_device.value, *((a.shape, a.dtype) for a in leaves)
        with self._lock:
            if key not in self._executables:
                self._executables[key] = self._compile(tree, leaves)
        executable, outputs = self._executables[key]
        return outputs.unflatten(executable(*leaves))

    def _compile(self, tree: PyTree, leaves: list[Scalar]) -> tuple[Callable, PyTree]:
        outputs = []

        def kernel(*flat: jax.Array) -> list[jax.Array]:
            results, structure = jax.tree.flatten(self.function(*tree.unflatten(flat)))
            outputs.append(structure)
            return results

        with _tracing:
            lowered = lower(kernel, leaves)
        options = compiler_options(self.optimization)
        if lowered.has_arctan and jax.__version_info__ < (0, 12):
            del options["xla_cpu_prefer_vector_width"]  # with 512 bits, XLA's arctan is wrong
        settings = jax.default_device.value, jax.config.values["jax_disable_most_optimizations"]
        key = lowered.digest, *options.items(), *settings
        kept = _search_of if self.optimization == Optimization.FULL else _executable_of
        known = kept(key) if lowered.is_complete else []
        if not known:
            known.append(lowered.program.compile(options))  # type: ignore
        return known[0], outputs[0]


def _shelf(size: int) -> Callable[[Hashable], list[Callable]]:
    """For each recent program a list, which is empty until someone puts its executable there."""
    return lru_cache(size)(lambda program: [])


_executable_of, _search_of = _shelf(PROGRAMS_KEPT), _shelf(SEARCHES_KEPT)
