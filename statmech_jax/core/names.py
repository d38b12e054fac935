"""Help with a misspelt name."""

from collections.abc import Iterable
from difflib import get_close_matches


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that gives the nearest known name, and all of them."""
    known = list(known)
    folded = {k.lower(): k for k in known}
    nearest = get_close_matches(str(name).lower(), folded, n=1, cutoff=0.5)
    guess = f"Did you mean {folded[nearest[0]]!r}? " if nearest else ""
    return f"{guess}The names are: {', '.join(known) or 'none'}."
