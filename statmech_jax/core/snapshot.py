"""A record of all that a function can read from outside, to tell whether it has changed.

Tracing a model takes longer than solving it at one point, and a snapshot takes far less. It follows
globals, closures, attributes and containers, with `pickle` to do the walking. Where it meets
something that it cannot look into, such as a file, it gives up, and the model is traced again.
"""

import builtins
import dis
import io
import pickle
import re
import sys
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property, lru_cache, reduce
from itertools import chain, takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import jax
from jax.core import Tracer

from statmech_jax.core.model import Model

MOST_BYTES, MOST_OBJECTS = 2**25, 2000  # beyond these, tracing again is quicker
# Their globals hold no value of a user's, though their closures may.
LIBRARIES = sys.stdlib_module_names | {
    *("jax", "jaxlib", "equinox", "numpy", "scipy", "pandas", "xarray", "statmech_jax")
}
# The names of the libraries' functions that read what no variable holds.
READS = re.compile(r"eval|exec|globals|getenv|open.*|load.*|read.*|.*from(file|txt)|memmap|.*Path")


@dataclass(frozen=True)
class Snapshot:
    """Two are equal if nothing has changed between them.

    Attributes:
        held: The objects that count by their addresses, which must not pass to others.
    """

    contents: bytes
    held: list[object] = field(compare=False)


def snapshot(subject: object) -> Snapshot | None:
    """What a function or a model reads from outside, to compare with an earlier record.

    Use it to keep what you have computed from a user's function for as long as that is valid.

    Returns:
        A record that supports `==`, or `None` if it cannot be told, as for a traced value.
    """
    file = _BoundedFile()
    walk = _Walk(file)
    try:
        walk.dump(subject)
        while attributes := walk.next_attributes():
            walk.dump(attributes)
    except Exception:  # a user's object may refuse to be pickled in any way
        return None
    return Snapshot(file.getvalue(), walk.held)


class _BoundedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MOST_BYTES:
            raise OverflowError
        return super().write(data)


class _Walk(pickle.Pickler):
    """Writes code by its address, with the values that it can reach. It is never read back."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.held: list[object] = []
        self._names: set[str] = set()
        self._read: dict[ModuleType, set[str]] = {}

    def reducer_override(self, obj: Any) -> Any:
        if obj is _placeholder:
            return NotImplemented
        is_library = _is_library(getattr(obj, "__module__", type(obj).__module__))
        reads = is_library and callable(obj) and READS.fullmatch(getattr(obj, "__name__", ""))
        if reads or isinstance(obj, (Tracer, jax.Ref)) or len(self.held) > MOST_OBJECTS:
            raise pickle.PicklingError
        if (reached := self._reached_from(obj)) is None:
            return NotImplemented if is_library else _with_attributes(obj)
        self.held.append(identity := obj.__code__ if isinstance(obj, FunctionType) else obj)
        return _placeholder, (), (id(identity), reached)

    def next_attributes(self) -> list[object]:
        """Those attributes of modules that some code names, and that have not been written yet."""
        found = []
        for module, read in list(self._read.items()):
            is_computed = self._names & {"getattr", "vars"} and not _is_library(module.__name__)
            named = vars(module).keys() if is_computed else vars(module).keys() & self._names
            new = sorted(name for name in named - read if not name.startswith("__"))
            found += [vars(module)[name] for name in new]
            read.update(new)
        return found

    def _reached_from(self, obj: Any) -> object:
        """What may change in an object that counts by its address, and `None` for plain data."""
        if isinstance(obj, FunctionType):
            cells = [cell.cell_contents for cell in obj.__closure__ or ()]
            return cells, obj.__defaults__, obj.__kwdefaults__, vars(obj), self._globals(obj)
        if isinstance(obj, type):
            is_made = obj.__module__ == "types" and is_dataclass(obj)  # by `make_dataclass`
            is_fixed = _is_library(obj.__module__) and not is_made
            return () if is_fixed else (obj.__bases__, _members(obj))
        if isinstance(obj, ModuleType):
            if not _is_library(obj.__name__):
                self._read.setdefault(obj, set())
            return ()
        if isinstance(obj, Model):
            return obj.__getstate__()
        if isinstance(obj, property):
            return (obj.fget,)
        if isinstance(obj, cached_property):
            return (obj.func,)
        if hasattr(type(obj), "__get__") and hasattr(obj, "__wrapped__"):  # `jit`, `cache`, ...
            return (obj.__wrapped__,)
        return () if isinstance(obj, jax.Array) else None

    def _globals(self, function: FunctionType) -> list[Any]:
        if _is_library(function.__globals__.get("__name__")):
            return []
        names = _names_in(function.__code__)
        self._names |= names.all
        package = function.__globals__.get("__package__")
        for name in names.imported:
            absolute_or_relative = map(sys.modules.get, (name, f"{package}.{name}".rstrip(".")))
            for module in filter(None, absolute_or_relative):
                self._read.setdefault(module, set())
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        closure = dict(zip(function.__code__.co_freevars, cells, strict=True))
        scope = ChainMap(closure, function.__globals__, builtins.__dict__)
        return [reduce(_in_module, path, scope.get(root)) for root, *path in names.paths]


class _Names(NamedTuple):
    """What some code names. A path is a variable from outside, with the attributes taken of it."""

    paths: tuple[tuple[str, ...], ...]
    imported: tuple[str, ...]
    all: frozenset[str]


@lru_cache(maxsize=MOST_OBJECTS)
def _names_in(code: CodeType) -> _Names:
    """Those of a function, and of the functions inside it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    is_attribute = lambda step: step.opname in ("LOAD_ATTR", "LOAD_METHOD")
    paths = [
        (step.argval, *(after.argval for after in takewhile(is_attribute, steps[i + 1 :])))
        for i, step in enumerate(steps)
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
    ]
    imported = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return _Names(
        paths=tuple(dict.fromkeys(chain(paths, *(names.paths for names in inner)))),
        imported=tuple(chain(imported, *(names.imported for names in inner))),
        all=frozenset(code.co_names).union(*(names.all for names in inner)),
    )


def _in_module(value: object, name: str) -> object:
    """An attribute of a module. Anything else counts as a whole."""
    return vars(value).get(name, value) if isinstance(value, ModuleType) else value


def _with_attributes(obj: object) -> tuple[object, ...]:
    """How an object pickles itself, and the attributes that it may leave out of that."""
    reduced = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    return _placeholder, (), (type(obj), parts, object.__getstate__(obj))


def _members(cls: type) -> dict[str, object]:
    """A class's methods and values, without Python's own bookkeeping."""
    is_own = lambda name: not name.startswith(("__", "_abc_"))
    return {n: v for n, v in vars(cls).items() if is_own(n) or callable(v)}


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in LIBRARIES


def _placeholder() -> None:
    """Stands in the record where a pickle would name a constructor."""
