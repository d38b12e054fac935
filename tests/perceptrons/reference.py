"""The reference rows, and slow but plain versions of the formulas."""

import itertools
import json
import math
from pathlib import Path

import numpy as np

ROWS = json.loads(Path(__file__).with_name("reference.json").read_text())


def rows(table, **wanted):
    found = [row for row in ROWS[table] if all(row[n] == v for n, v in wanted.items())]
    assert found
    return found


def columns(table, *names, **wanted):
    """Some columns of the rows with the wanted values. A missing number is NaN."""
    number = lambda value: math.nan if value is None else value
    found = rows(table, **wanted)
    return [np.array([number(row.get(name)) for row in found], float) for name in names]


def all_signs(K, mu):
    """Every vector of outputs, and its V for the chemical potentials `mu`, by order."""
    signs = np.array(list(itertools.product([1.0, -1.0], repeat=K)))
    C = lambda m: sum(signs[:, list(s)].prod(1) for s in itertools.combinations(range(K), m))
    return signs, -C(1) + sum(value * C(m) for m, value in mu.items())
