"""What has been worked out for a user's function, kept while nothing that it reads changes."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar

from statmech_jax._jax.arrays import is_traced

FUNCTIONS_KEPT = 64
_Built = TypeVar("_Built")


def remembered(record: Hashable | None, build: Callable[[], _Built]) -> _Built:
    """`build()`, once for each `snapshot`. With none, or if it holds a tracer, it is not kept."""
    if kept := _kept(record) if record else []:
        return kept[0]
    built = build()
    if record and not is_traced(built):
        _kept(record).append(built)
    return built


@lru_cache(maxsize=FUNCTIONS_KEPT)
def _kept(record: Hashable) -> list[Any]:
    return []
