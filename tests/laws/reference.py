"""Independent values. `about` in the file says what each is."""

import json
from pathlib import Path

import numpy as np

_ROWS = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))


def columns(name):
    rows = _ROWS[name]
    return {key: np.array([row[key] for row in rows], float) for key in rows[0]}
