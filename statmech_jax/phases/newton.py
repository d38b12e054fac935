"""Newton's method for a stationary point of any index, and what its Hessian says."""

from collections.abc import Iterator

import numpy as np

from statmech_jax.core.precision import EPS
from statmech_jax.phases.landscape import Landscape, Point

Signature = tuple[int, ...]


def inverse(matrix: np.ndarray, width: np.ndarray) -> np.ndarray | None:
    """The inverse of a matrix whose rows differ greatly in size, or `None` if it has none."""
    scaled = matrix * width
    rows = np.abs(scaled).max(axis=1, initial=0.0)
    if not (np.isfinite(rows).all() and rows.all()):
        return None
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            result = np.linalg.inv(scaled / rows[:, None]) * width[:, None] / rows
    except np.linalg.LinAlgError:
        return None
    return result if np.isfinite(result).all() else None


def axis(size: int, index: int) -> np.ndarray:
    """The normal that fixes one component of z."""
    normal = np.zeros(size)
    normal[index] = 1.0
    return normal


def correct(
    land: Landscape, z: np.ndarray, held: np.ndarray, level: int, normal: np.ndarray, steps: int = 9
) -> Point | None:
    """The state on the plane through `z` with the given normal, with its tangent, or `None`.

    Its `error` holds only the last step until `assess` has seen it.
    """
    box, n = land.box, land.n
    free = np.flatnonzero(held == 0)
    columns = np.concatenate([free, np.arange(n, z.size)])
    block, last, width = (free[:, None], columns), np.inf, box.width(z)
    fixed = normal != 0 if np.count_nonzero(normal[columns]) == 1 else np.zeros(z.size, bool)
    # With two controls, as in a plane, the normal is not used and both stay as they are.
    rows = normal[None, columns] if z.size == n + 1 else np.eye(columns.size)[free.size :]
    for _ in range(steps):
        point = land.evaluate(z, held, level)
        gradient = point.grad[free]
        inv = inverse(np.concatenate([point.hess[block], rows]), width[columns])
        if inv is None or not np.isfinite(point.f + gradient.sum()):
            return None
        step = np.zeros(z.size)
        step[columns] = -inv[:, : free.size] @ gradient
        step[fixed] = 0.0
        floor = 1e-13 * box.size(z) + 2 * EPS * np.abs(z)
        left = np.abs(step) - box.overshoot(z, step)
        size = (left / floor).max()
        done = size <= 1
        moved = z if done else box.move(z, step)
        stuck = done or np.array_equal(moved, z)
        if not done and (stuck or last / 3 < size) and size < 1e10:
            land.measure_noise(point, averages=False)
            floor[columns] += 2 * np.abs(inv[:, : free.size]) @ point.noise[free]
            done = size < 100 or bool((left <= floor).all())
        if done:
            tangent = np.zeros(z.size)
            tangent[columns] = inv[:, -1]
            point.tangent = tangent / np.linalg.norm(tangent / width)
            point.error = np.abs(step)
            # The control's last step is free, and orders states that are very close.
            point.z = np.append(z[:-1], z[-1] + step[-1])
            point.f += point.grad[-1] * step[-1]
            point.grad = point.grad + point.hess[:, -1] * step[-1]
            return point
        if stuck or size > 30 * last > 3e5:
            return None
        z, last = moved, size
    return None


def assess(land: Landscape, point: Point) -> Point:
    """Give a state its error, on the cheapest rule from its own on that meets the tolerance."""
    while True:
        land.measure_noise(point)
        free, width = point.free, land.box.width(point.z)
        columns = np.append(free, land.n)
        normal = point.tangent / width**2
        inv = inverse(
            np.vstack([point.hess[free[:, None], columns], normal[columns]]), width[columns]
        )
        if inv is None:
            return point
        point.error = np.zeros(point.z.size)
        point.error[columns] = np.abs(inv[:, :-1]) @ point.noise[free]
        point.error[columns] += np.abs(inv[:, :-1] @ point.grad[free]) * (
            np.append(land.box.on_wall(point.z)[free], 0) == 0
        )
        _snap(land, point)
        # A margin, because transitions are less well conditioned than the states around them.
        can_improve = point.coarse and point.level < land.chart.problem.averages.max_level
        if not can_improve or land.excess(point) < 0.1:
            return point
        if abs(point.tangent[-1]) > 0.05 * width[-1]:
            normal = np.sign(point.tangent[-1]) * axis(point.z.size, -1)
        finer = correct(land, point.z, point.held, point.level + 1, normal)
        if finer is None:
            return point
        point = finer


def _snap(land: Landscape, point: Point) -> None:
    """Put on its wall each coordinate that only noise keeps off a regular end."""
    distance, upper, singular = land.box.reach(point.z)
    noisy = ~singular & (distance <= np.minimum(2 * point.error[:-1], 1e-13 * land.box.scale))
    noisy &= np.isfinite(land.box.ends).any(axis=0)
    if noisy.any():
        point.z = np.append(
            np.where(noisy, np.where(upper, *land.box.walls[::-1]), point.z[:-1]), point.value
        )


def blocks(land: Landscape, held: np.ndarray) -> Iterator[np.ndarray]:
    """The free coordinates, and then what is left as each outer run of one sense is dropped."""
    free = np.flatnonzero(held == 0)
    sense = land.chart.sense[free]
    for start in range(free.size):
        if start == 0 or sense[start] != sense[start - 1]:
            yield free[start:]


def signature(land: Landscape, point: Point) -> Signature:
    """For each of the `blocks`, how many more negative curvatures it has than it declares."""
    width, counts = land.box.width(point.z), []
    for block in blocks(land, point.held):
        matrix = point.hess[block[:, None], block] * width[block] * width[block, None]
        for _ in range(2 * (block.size > 1)):
            rows = np.sqrt(np.abs(matrix).max(axis=1))
            rows[rows == 0] = 1.0
            matrix = matrix / np.outer(rows, rows)
        negative = (np.linalg.eigvalsh(matrix) < 0).sum()
        counts.append(int(negative - (land.chart.sense[block] < 0).sum()))
    return tuple(counts)


def ratios(
    land: Landscape, point: Point, other: Point, block: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The curvatures of `other` over those of `point` along their common axes, and the axes.

    Unlike eigenvalues, they do not depend on the units of the variables.
    """
    index, width = (block[:, None], block), land.box.width(point.z)[block]
    inv = inverse(point.hess[index], width)
    if inv is not None:
        product = inv @ other.hess[index] * width / width[:, None]
        if np.isfinite(product).all():
            values, vectors = np.linalg.eig(product)
            # A double ratio may round to a complex pair, whose parts span the same plane.
            parts = np.where(np.imag(values) < 0, np.imag(vectors), np.real(vectors))
            return np.real(values), parts
    return np.ones(block.size), np.eye(block.size)
