"""Tables 1 to 3 of the perceptron paper, beside the printed values."""

from pathlib import Path
from typing import NamedTuple

from statmech_jax.perceptrons import machine
from statmech_jax.reproduce.output import save_table


class Printed(NamedTuple):
    """A row of Table 2 or 3, with the counts of negative units that its machine accepts."""

    name: str
    counts: tuple[int, ...]
    symbol: str
    mu: str
    c1: str
    cK: str
    alpha_c: str


PRINTED = {
    2: (
        Printed("AND", (0,), "triangle", "< 1", "1", "1", "1"),
        Printed("OR", (0, 1), "square", "1", "1/4", "-1/2", "11.01"),
        Printed("XOR", (1,), "circle", "> 1", "0", "-1", "5.50"),
    ),
    3: (
        Printed("AND", (0,), "triangle", "< 1", "1", "1", "2/3"),
        Printed("committee", (0, 1), "star", "1", "5/12", "-3/4", "4.02"),
        Printed("one negative", (1,), "diamond", "> 1", "1/3", "-1", "3.669"),
        Printed("parity", (0, 2), "circle", "-inf", "0", "1", "10.37"),
        Printed("parity", (1, 3), "circle", "inf", "0", "-1", "10.37"),
    ),
}


def machines(K: int, name: str, out: Path) -> list[Path]:
    """Table 2 or 3: the machines among the pure cases."""
    rows = []
    for printed in PRINTED[K]:
        found = machine(K, printed.counts)
        rows.append(
            {
                "machine": printed.name,
                "negative_units": " ".join(map(str, printed.counts)),
                "symbol": printed.symbol,
                "mu": printed.mu,
                "c1": round(found["c1"], 14) + 0.0,
                "c1_printed": printed.c1,
                f"c{K}": round(found[f"c{K}"], 14) + 0.0,
                f"c{K}_printed": printed.cK,
                "alpha_c": found["alpha_c"],
                "alpha_c_printed": printed.alpha_c,
                "error": found["error"],
            }
        )
    return save_table(out, name, rows)


def table_1(out: Path) -> list[Path]:
    """Table 1: the pure cases at each K, beside the values of the printed formulas."""
    from scipy.integrate import quad
    from scipy.stats import norm

    rows = []
    for K in (*range(2, 11), 25, 101):
        power = lambda t, K=K: t * t * norm.pdf(t) * norm.sf(t) ** (K - 1)
        below, above = quad(power, -12, 0)[0], quad(power, 0, 12)[0]
        rare = 2.0 ** (1 - K)
        cases = (
            ("I", "< 1", [0], 1.0, 1.0, K / 2),
            ("II", "1", [0, 1], 1 - (2 - rare) / K, rare - 1, K / 2 - K * below),
            ("III", "> 1", [1], 1 - 2 / K, -1.0, K / 2 - K * (below - above)),
        )
        for case, mu, counts, c1, cK, inverse in cases:
            found = machine(K, counts)
            rows.append(
                {
                    "K": K,
                    "case": case,
                    "mu": mu,
                    "c1": found["c1"],
                    "c1_printed": c1,
                    "cK": found[f"c{K}"],
                    "cK_printed": cK,
                    "alpha_c": found["alpha_c"],
                    "alpha_c_printed": 1 / inverse,
                }
            )
    return save_table(out, "perceptrons_table1", rows)
