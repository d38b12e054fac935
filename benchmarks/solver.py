"""The solver beside its peers, and beside itself."""

import subprocess
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import statmech_jax as sm
from benchmarks import peers, workloads
from benchmarks.measure import Row, Timing, count_compilations, timed
from benchmarks.workloads import Workload
from statmech_jax._jax.blocks import cores
from statmech_jax._jax.compilation import Optimization, compiler_options
from statmech_jax._jax.devices import on_accelerator
from statmech_jax._jax.sharing import shared
from statmech_jax.core.refinement import CHEAPEST
from statmech_jax.core.retracing import trace
from statmech_jax.solver.landscape import Landscape

LOCAL, GLOBAL = sm.Options(starts=1), sm.Options(starts=16)


def run(quick: bool) -> list[Row]:
    """Every row of the solver."""
    points, headline = 10_000 if quick else 100_000, workloads.headline()
    rows = list(_headline(headline, points))
    for workload in [] if quick else workloads.others():
        rows += _against_optimistix(workload, points)[0]
    swept = (workloads.with_average(), 2), (workloads.random_field(), 1)
    averages = [row for case in swept for row in _with_average(*case, points // 5)]
    return [*rows, *averages, *_overheads(headline, points)]


def _solve(workload: Workload, options: sm.Options, points: int, repeats: int = 5) -> Timing:
    controls = workload.controls(points)
    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        return timed(lambda: sm.solve(workload.model, options=options, **controls), repeats)


def _against_optimistix(
    workload: Workload, points: int, targets: tuple[float | None, ...] = (None, None)
) -> tuple[list[Row], Timing, peers.Peer]:
    local, searched = _solve(workload, LOCAL, points), _solve(workload, GLOBAL, points, 2)
    truth = np.asarray(searched.result[workload.result])
    peer, default = peers.optimistix(workload, truth, 3), _solve(workload, sm.Options(), points)
    # Where they differ, the peer has one start and we have the lower free energy of sixteen.
    if peer.wrong > 0.75 * points or np.mean(searched.result.converged) < 0.999:
        raise SystemExit(f"{workload.name}: the answers do not agree.")
    if peers.count_wrong(default.result[workload.result], truth):
        raise SystemExit(f"{workload.name}: the default call differs from a search at each point.")
    each = lambda timing: f"{timing.warm / points * 1e6:.2g} µs"
    wrong = peers.count_wrong(local.result[workload.result], truth)
    ways = {
        "starts=1": (
            local,
            targets[0],
            f"{wrong} not the equilibrium; {each(peer.timing)} ({peer})",
        ),
        "the default call": (default, targets[1], f"first call {default.first:.1f} s"),
        "16 starts at each point": (searched, None, f"first call {searched.first:.1f} s"),
        "one evaluation": (one_evaluation(workload, points), None, "f, gradient and Hessian"),
    }
    rows = [
        Row(
            f"{workload.name}: {way} against Optimistix",
            peer.timing.warm / ours.warm,
            at_least=target,
            detail=f"{each(ours)}, {detail}",
        )
        for way, (ours, target, detail) in ways.items()
    ]
    return rows, local, peer


def one_evaluation(workload: Workload, points: int) -> Timing:
    """f, its gradient and its Hessian once at each point, if all cores shared the work evenly."""
    problem, lanes = trace(workload.model)[0], points if on_accelerator() else 264
    turns = max(points // lanes, 16)
    controls = {**workload.model.defaults, **workload.controls(lanes)}

    def repeated(r: Any, varying: Any) -> Any:
        # Each result feeds the next evaluation, so that the compiler cannot drop any.
        nudged = lambda r, varying: (
            r
            + 1e-300 * sum(jax.tree.leaves(Landscape(problem, varying, {}, CHEAPEST).expansion(r)))
        )
        step = shared(lambda r: nudged(r, varying), r)
        return jax.lax.fori_loop(0, turns, lambda _, r: step(r), r)

    given = np.full((problem.size, lanes), 1.5), {n: np.full(lanes, v) for n, v in controls.items()}
    given = jax.device_put(given)
    kernel = jax.jit(repeated).lower(*given).compile(compiler_options(Optimization.FULL))
    timing = timed(lambda: kernel(*given))
    shared_by = 1 if on_accelerator() else cores()
    return replace(timing, warm=timing.warm * points / (turns * lanes * shared_by))


def _headline(workload: Workload, points: int) -> Iterator[Row]:
    rows, local, peer = _against_optimistix(workload, points, (50, 2))
    yield from rows
    name, truth = workload.name, np.asarray(local.result[workload.result])
    loop = peers.scipy_loop(workload, truth, 200)
    detail = f"{loop.timing.warm / points * 1e6:.0f} µs ({loop})"
    yield Row(
        f"{name}: starts=1 against SciPy",
        loop.timing.warm / local.warm,
        detail=detail,
    )

    plane = workload.controls(points // 100) | {"K": np.linspace(2, 20, 100)}
    swept = timed(lambda: sm.sweep(workload.model, plane, progress=False), 3)
    detail = f"{swept.warm / points * 1e6:.2g} µs"
    yield Row(
        f"{name}: sweep of a plane in alpha and K",
        peer.timing.warm / swept.warm,
        at_least=8,
        detail=detail,
    )

    command = [sys.executable, "-m", "benchmarks.compiled", str(points)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    one_core, numba, wrong = map(float, printed.split())
    detail = f"{one_core / points * 1e6:.2g} µs; {numba / points * 1e6:.2g} µs ({wrong:.0f} wrong)"
    yield Row(
        f"{name}: starts=1 against numba, one core", numba / one_core, at_least=1, detail=detail
    )
    yield Row(f"{name}: all cores against one", one_core / local.warm, at_least=1.7)


def _with_average(workload: Workload, target: float, points: int) -> Iterator[Row]:
    swept = timed(lambda: sm.sweep(workload.model, workload.controls(points), progress=False), 3)
    peer = peers.optimistix(workload, swept.result[workload.result].values, 2)
    if peer.wrong > points / 2 or swept.result["status"].any():
        raise SystemExit(f"{workload.name}: the answers do not agree.")
    ours, theirs = (f"{timing.warm / points * 1e6:.0f} µs" for timing in (swept, peer.timing))
    detail = f"{ours}, first call {swept.first:.1f} s; {theirs} ({peer})"
    name = f"{workload.name}: a sweep against Optimistix"
    yield Row(name, peer.timing.warm / swept.warm, at_least=target, detail=detail)


def _overheads(workload: Workload, points: int) -> Iterator[Row]:
    def result(values: Any) -> Any:
        controls = {workload.along: values, **workload.fixed}
        return sm.solve(workload.model, options=LOCAL, **controls)[workload.result]

    grid = jnp.asarray(workload.controls(points)[workload.along])
    total = lambda values: result(values).sum()
    value, both = jax.jit(total), jax.jit(jax.value_and_grad(total))
    dearer, alone = timed(lambda: both(grid)).warm, timed(lambda: value(grid)).warm
    detail = f"{dearer / points * 1e6:.2g} µs; {alone / points * 1e6:.2g} µs"
    yield Row(
        "value and gradient against value, in jit", dearer / alone, at_most=1.5, detail=detail
    )

    # With gamma = 2 the free energy falls without limit toward an end.
    clean = workload.controls(points) | {"gamma": np.full(points, workload.fixed["gamma"])}
    spoilt = clean | {"gamma": np.where(np.arange(points) % 100, clean["gamma"], 2)}
    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        good, bad = (
            timed(lambda c=c: sm.solve(workload.model, options=LOCAL, **c)) for c in (clean, spoilt)
        )
    failed = int((bad.result.status == sm.Status.FAILED).sum())
    yield Row(
        "1% hopeless points against none",
        bad.warm / good.warm,
        at_most=1.5,
        detail=f"{failed} FAILED",
    )
    yield Row(
        "ten times the points", _solve(workload, LOCAL, 10 * points).warm / good.warm, at_most=11
    )

    few, many = (_solve(workload, sm.Options(), n, 3).warm for n in (points, 10 * points))
    yield Row("the same in the default call", many / few, at_most=11)

    yield from (_one_point(workload, options) for options in (LOCAL, GLOBAL))
    with count_compilations() as compilations:
        result(np.ones(777))
    yield Row("compilations for a new length", len(compilations), "", at_most=0)


def _one_point(workload: Workload, options: sm.Options) -> Row:
    one = lambda alpha: sm.solve(workload.model, options=options, alpha=alpha, **workload.fixed)
    outside, inside = (1e6 * timed(lambda c=c: c(3.0)).warm for c in (one, jax.jit(one)))
    return Row(
        f"one point, starts={options.starts}", outside, "µs", detail=f"{inside:.0f} µs under jit"
    )
