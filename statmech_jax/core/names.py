"""Names as people type them: in another form of the same letter, or misspelt."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar
from unicodedata import normalize

import jax

_Name = TypeVar("_Name")
_Value = TypeVar("_Value")


def spelt(name: _Name, known: Collection[str]) -> _Name | str:
    """`name` as `known` spells it, or as it is if it is unknown.

    Python folds the letters of an identifier, µ to μ and ϕ to φ, but not those of a string.
    """
    if not isinstance(name, str) or name in known:
        return name
    folded = normalize("NFKC", name)
    return next((k for k in known if normalize("NFKC", k) == folded), name)


def respelt(given: Mapping[Any, _Value], known: Collection[str]) -> dict[str, _Value]:
    """`given`, with its keys as `known` spells them."""
    keys: dict[str, Any] = {}
    for key in given:
        if (first := keys.setdefault(spelt(key, known), key)) != key:
            raise TypeError(f"{key} is given twice, as {first!a} and {key!a}: leave out one.")
    return {name: given[key] for name, key in keys.items()}


@jax.tree_util.register_pytree_node_class
class ByName(dict[str, _Value]):
    """A dict that finds a name in any of its spellings."""

    def __getitem__(self, name: str) -> _Value:
        return super().__getitem__(spelt(name, self.keys()))

    def __contains__(self, name: object) -> bool:
        return spelt(name, self.keys()) in self.keys()

    def get(self, name: str, default: Any = None, /) -> Any:
        return super().get(spelt(name, self.keys()), default)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (dict(self),), None

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "ByName[Any]":
        return cls(*leaves)


def by_name(values: dict[str, _Value], typed: Iterable[str] = ()) -> dict[str, _Value]:
    """`values` for the user, as a `ByName` if its names or those `typed` go beyond ASCII.

    Otherwise it stays a dict, since JAX will not map over a dict and a subclass together.
    """
    return values if "".join([*values, *typed]).isascii() else ByName(values)


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that gives the nearest known name, and all of them."""
    known = list(known)
    folded = {k.lower(): k for k in known}
    nearest = get_close_matches(str(name).lower(), folded, n=1, cutoff=0.5)
    guess = f"Did you mean {folded[nearest[0]]!r}? " if nearest else ""
    return f"{guess}The names are: {', '.join(known) or 'none'}."
