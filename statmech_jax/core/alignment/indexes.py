"""Whether two axes have the same labels, and if not, how they differ."""

import pandas as pd


def same_labels(a: pd.Index, b: pd.Index) -> bool:
    """Whether they have the same labels, in any order and however often."""
    return a.equals(b) or not (len(_without(a, b)) or len(_without(b, a)))


def share_labels(a: pd.Index, b: pd.Index) -> bool:
    """Whether they have a label in common."""
    return len(_without(a, b)) < len(a)


def require_same(where: str, first: tuple[str, pd.Index], second: tuple[str, pd.Index]) -> None:
    """Refuse two arguments, each with its labels, unless one's are a reordering of the other's."""
    if first[1].equals(second[1]):
        return
    faults = [
        f"only {key} has {listed(extra)}"
        for (key, index), (_, other) in ((first, second), (second, first))
        if len(extra := _without(index, other))
    ] or [
        f"{key} has {listed(index[index.duplicated()])} more than once"
        for key, index in (first, second)
        if not index.is_unique
    ]
    if faults:
        raise ValueError(
            f"{first[0]} and {second[0]} cannot be aligned along {where}: {', and '.join(faults)}. "
            "Give them the same labels, as with .reindex(), or pass .values to go by position."
        )


def listed(index: pd.Index) -> str:
    """The first few labels."""
    labels = index.unique()
    more = f" and {len(labels) - 5} more" * (len(labels) > 5)
    return ", ".join(map(repr, labels[:5].tolist())) + more


def _without(a: pd.Index, b: pd.Index) -> pd.Index:
    return a[b.unique().get_indexer_for(a) < 0] if a.nlevels == b.nlevels else a
