"""Numbers, lists and ranges as they are typed."""

import math
from collections.abc import Iterable

import numpy as np

from statmech_jax.core.memory import require_memory


def assignments(words: Iterable[str]) -> dict[str, str]:
    """The words `name=text`, by name."""
    found: dict[str, str] = {}
    for word in words:
        name, _, text = (part.strip() for part in word.partition("="))
        if not name.isidentifier() or not text:
            raise ValueError(f"{word!r} must be NAME=VALUE with no spaces, as in T=0.5.")
        if name in found:
            raise ValueError(f"{name} is given twice. For several values, write {name}=1,2,3.")
        found[name] = text
    return found


def parse_number(name: str, text: str) -> float:
    """A decimal number, a fraction or `inf`."""
    numerator, slash, denominator = text.replace("−", "-").partition("/")
    try:
        value = float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if math.isnan(value):
        raise ValueError(
            f"{name}: {text!r} is not a number. Write {name}=0.5, a list {name}=1,2,5 or a range "
            f"{name}=START:STOP:COUNT."
        )
    return value


def parse_values(name: str, text: str) -> np.ndarray:
    """One number, or the axis that numbers and ranges between commas make."""
    if "," not in text and ":" not in text:
        return np.asarray(parse_number(name, text))
    parts = text.removesuffix(",").split(",")
    for part in parts[1:]:
        if len(part) > 1 and part[0] == "0" and part[1].isdigit():
            raise ValueError(f"{name}={text}: a comma separates values. Write 1000 and 0.05.")
    pieces = [_range(name, p) if ":" in p else np.array([parse_number(name, p)]) for p in parts]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _range(name: str, text: str) -> np.ndarray:
    fields = text.split(":")
    log = fields[-1] == "log"
    if len(fields) != 3 + log:
        raise ValueError(f"{name}={text}: a range is START:STOP:COUNT or START:STOP:COUNT:log.")
    start, stop, count = (parse_number(name, field) for field in fields[:3])
    if not (math.isfinite(start) and math.isfinite(stop)):
        raise ValueError(f"{name}={text}: the ends of a range must be finite.")
    if not count.is_integer() or count < 1 + (start != stop):
        raise ValueError(
            f"{name}={text}: the third number counts the points, both ends among them, so it must "
            "be an integer of at least 2."
        )
    require_memory(24 * count, f"{name}={text}: {count:.3g} values", "Take fewer.")
    if log and np.sign(start) * np.sign(stop) <= 0:
        raise ValueError(f"{name}={text}: a logarithmic range cannot reach or cross zero.")
    return (np.geomspace if log else np.linspace)(start, stop, int(count))
