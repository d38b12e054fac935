"""The standard test functions of global optimisation, with their domains and known minima.

Each takes the array library first, so that SciPy gets it in plain NumPy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import pi


class Function(NamedTuple):
    """`minimum` has the digits with which it is usually printed, to within `digits`."""

    f: Callable[[Any, Any], Any]
    bounds: list[tuple[float, float]]
    minimum: float
    digits: float = 1e-8


def _of_two(f: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda xp, z: f(xp, z[0], z[1])


def _cube(lower: float, upper: float, size: int = 2) -> list[tuple[float, float]]:
    return [(lower, upper)] * size


def ackley(xp: Any, x: Any) -> Any:
    ripples = xp.exp(xp.cos(2 * pi * x).mean())
    return 20 + np.e - 20 * xp.exp(-0.2 * xp.sqrt((x**2).mean())) - ripples


def beale(_: Any, x: Any, y: Any) -> Any:
    return sum((c - x + x * y**k) ** 2 for k, c in enumerate((1.5, 2.25, 2.625), 1))


def bohachevsky(xp: Any, x: Any, y: Any) -> Any:
    return x**2 + 2 * y**2 - 0.3 * xp.cos(3 * pi * x) - 0.4 * xp.cos(4 * pi * y) + 0.7


def branin(xp: Any, x: Any, y: Any) -> Any:
    valley = y - 5.1 * x**2 / (4 * pi**2) + 5 * x / pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * pi)) * xp.cos(x) + 10


def colville(_: Any, x: Any) -> Any:
    a, b, c, d = x
    valleys = 100 * (a**2 - b) ** 2 + (a - 1) ** 2 + (c - 1) ** 2 + 90 * (c**2 - d) ** 2
    return valleys + 10.1 * ((b - 1) ** 2 + (d - 1) ** 2) + 19.8 * (b - 1) * (d - 1)


def cross_in_tray(xp: Any, x: Any, y: Any) -> Any:
    tray = xp.exp(abs(100 - xp.sqrt(x**2 + y**2) / pi))
    return -1e-4 * (abs(xp.sin(x) * xp.sin(y) * tray) + 1) ** 0.1


def dixon_price(_: Any, x: Any) -> Any:
    return (x[0] - 1) ** 2 + (np.arange(2, len(x) + 1) * (2 * x[1:] ** 2 - x[:-1]) ** 2).sum()


def easom(xp: Any, x: Any) -> Any:
    return -xp.cos(x[0]) * xp.cos(x[1]) * xp.exp(-((x - pi) ** 2).sum())


def eggholder(xp: Any, x: Any, y: Any) -> Any:
    wave = lambda u: xp.sin(xp.sqrt(abs(u)))
    return -(y + 47) * wave(y + x / 2 + 47) - x * wave(x - y - 47)


def goldstein_price(_: Any, x: Any, y: Any) -> Any:
    first = (x + y + 1) ** 2 * (19 - 14 * x + 3 * x**2 - 14 * y + 6 * x * y + 3 * y**2)
    second = (2 * x - 3 * y) ** 2 * (18 - 32 * x + 12 * x**2 + 48 * y - 36 * x * y + 27 * y**2)
    return (1 + first) * (30 + second)


def griewank(xp: Any, x: Any) -> Any:
    return 1 + (x**2).sum() / 4000 - xp.cos(x / np.sqrt(np.arange(1, len(x) + 1))).prod()


_HARTMANN = {
    3: (
        [[3, 10, 30], [0.1, 10, 35], [3, 10, 30], [0.1, 10, 35]],
        [[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]],
    ),
    6: (
        [
            [10, 3, 17, 3.5, 1.7, 8],
            [0.05, 10, 17, 0.1, 8, 14],
            [3, 3.5, 1.7, 10, 17, 8],
            [17, 8, 0.05, 10, 0.1, 14],
        ],
        [
            [1312, 1696, 5569, 124, 8283, 5886],
            [2329, 4135, 8307, 3736, 1004, 9991],
            [2348, 1451, 3522, 2883, 3047, 6650],
            [4047, 8828, 8732, 5743, 1091, 381],
        ],
    ),
}


def hartmann(xp: Any, x: Any) -> Any:
    stiffness, centres = map(np.array, _HARTMANN[len(x)])
    return -np.array([1, 1.2, 3, 3.2]) @ xp.exp(-(stiffness * (x - centres / 1e4) ** 2).sum(1))


def holder_table(xp: Any, x: Any, y: Any) -> Any:
    return -abs(xp.sin(x) * xp.cos(y) * xp.exp(abs(1 - xp.sqrt(x**2 + y**2) / pi)))


def levy(xp: Any, x: Any) -> Any:
    w = 1 + (x - 1) / 4
    middle = ((w[:-1] - 1) ** 2 * (1 + 10 * xp.sin(pi * w[:-1] + 1) ** 2)).sum()
    return xp.sin(pi * w[0]) ** 2 + middle + (w[-1] - 1) ** 2 * (1 + xp.sin(2 * pi * w[-1]) ** 2)


def michalewicz(xp: Any, x: Any) -> Any:
    return -(xp.sin(x) * xp.sin(np.arange(1, len(x) + 1) * x**2 / pi) ** 20).sum()


def rastrigin(xp: Any, x: Any) -> Any:
    return (10 + x**2 - 10 * xp.cos(2 * pi * x)).sum()


def rosenbrock(_: Any, x: Any) -> Any:
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (x[:-1] - 1) ** 2).sum()


def schaffer(xp: Any, x: Any, y: Any) -> Any:
    return 0.5 + (xp.sin(x**2 - y**2) ** 2 - 0.5) / (1 + 0.001 * (x**2 + y**2)) ** 2


def schwefel(xp: Any, x: Any) -> Any:
    return -(x * xp.sin(xp.sqrt(abs(x)))).sum()


def shekel(wells: int) -> Callable[[Any, Any], Any]:
    pairs = [(4, 4), (1, 1), (8, 8), (6, 6), (3, 7), (2, 9), (5, 3), (8, 1), (6, 2), (7, 3.6)]
    centres, widths = np.tile(pairs, 2)[:wells], np.array([1, 2, 2, 4, 4, 6, 3, 7, 5, 5])[:wells]
    return lambda _, x: -(1 / (((x - centres) ** 2).sum(1) + widths / 10)).sum()


def shubert(xp: Any, x: Any) -> Any:
    k = np.arange(1, 6)
    return (k @ xp.cos((k + 1) * x[0] + k)) * (k @ xp.cos((k + 1) * x[1] + k))


def six_hump_camel(_: Any, x: Any, y: Any) -> Any:
    return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + 4 * (y**2 - 1) * y**2


def styblinski_tang(_: Any, x: Any) -> Any:
    return (x**4 - 16 * x**2 + 5 * x).sum() / 2


def zakharov(_: Any, x: Any) -> Any:
    s = np.arange(1, len(x) + 1) @ x / 2
    return (x**2).sum() + s**2 + s**4


FUNCTIONS = {
    "Ackley": Function(ackley, _cube(-32.768, 32.768), 0),
    "Beale": Function(_of_two(beale), _cube(-4.5, 4.5), 0),
    "Bohachevsky": Function(_of_two(bohachevsky), _cube(-100, 100), 0),
    "Branin": Function(_of_two(branin), [(-5, 10), (0, 15)], 0.397887, 1e-6),
    "Colville": Function(colville, _cube(-10, 10, 4), 0),
    "cross-in-tray": Function(_of_two(cross_in_tray), _cube(-10, 10), -2.06261, 1e-5),
    "Dixon–Price 4": Function(dixon_price, _cube(-10, 10, 4), 0),
    "Easom": Function(easom, _cube(-100, 100), -1),
    "eggholder": Function(_of_two(eggholder), _cube(-512, 512), -959.6407, 1e-4),
    "Forrester": Function(
        lambda xp, x: (6 * x[0] - 2) ** 2 * xp.sin(12 * x[0] - 4), [(0, 1)], -6.02074, 1e-5
    ),
    "Goldstein–Price": Function(_of_two(goldstein_price), _cube(-2, 2), 3),
    "Gramacy–Lee": Function(
        lambda xp, x: xp.sin(10 * pi * x[0]) / (2 * x[0]) + (x[0] - 1) ** 4,
        [(0.5, 2.5)],
        -0.869011,
        1e-6,
    ),
    "Griewank": Function(griewank, _cube(-600, 600), 0),
    "Hartmann 3": Function(hartmann, _cube(0, 1, 3), -3.86278, 1e-5),
    "Hartmann 6": Function(hartmann, _cube(0, 1, 6), -3.32237, 1e-5),
    "Hölder table": Function(_of_two(holder_table), _cube(-10, 10), -19.2085, 1e-4),
    "Levy 4": Function(levy, _cube(-10, 10, 4), 0),
    "Michalewicz 2": Function(michalewicz, _cube(0, pi), -1.8013, 1e-4),
    "Michalewicz 5": Function(michalewicz, _cube(0, pi, 5), -4.687658, 1e-6),
    "Rastrigin": Function(rastrigin, _cube(-5.12, 5.12), 0),
    "Rosenbrock 4": Function(rosenbrock, _cube(-5, 10, 4), 0),
    "Schaffer": Function(_of_two(schaffer), _cube(-100, 100), 0),
    "Schwefel": Function(schwefel, _cube(-500, 500), -2 * 418.9829, 1e-4),
    "Shekel 5": Function(shekel(5), _cube(0, 10, 4), -10.1532, 1e-4),
    "Shekel 7": Function(shekel(7), _cube(0, 10, 4), -10.4029, 1e-4),
    "Shekel 10": Function(shekel(10), _cube(0, 10, 4), -10.5364, 1e-4),
    "Shubert": Function(shubert, _cube(-10, 10), -186.7309, 1e-4),
    "six-hump camel": Function(_of_two(six_hump_camel), [(-3, 3), (-2, 2)], -1.0316, 1e-4),
    "Styblinski–Tang 4": Function(styblinski_tang, _cube(-5, 5, 4), -4 * 39.16617, 1e-4),
    "Zakharov 4": Function(zakharov, _cube(-5, 10, 4), 0),
}
