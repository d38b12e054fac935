"""Progress bars and Ctrl-C."""

import gc
import re
import signal
import sys
import time

import ipywidgets
import numpy as np
import pytest
import tqdm.auto
import tqdm.notebook

import statmech_jax as sm
from statmech_jax.core import progress
from statmech_jax.solver.drivers import concrete

MAGNET = sm.classics.curie_weiss()
T = np.linspace(0.5, 2, 300)
WORK = {
    "search": lambda: sm.solve(MAGNET, T=T, h=0.1),
    "local": lambda: sm.solve(MAGNET, T=T, h=0.1, options=sm.Options(starts=1)),
    "sweep": lambda: sm.sweep(MAGNET, {"T": T, "h": 0.1}),
    "branches": lambda: sm.branches(MAGNET, "T", (1.5, 2)),
    "phase_diagram": lambda: sm.phase_diagram(MAGNET, {"T": (1.5, 2), "h": (0.1, 0.2)}),
    "fit": lambda: sm.fit(MAGNET, {"m": [0.1, 0.2]}, free={"T": 2.0}, fixed={"h": [0.1, 0.2]}),
}
each = pytest.mark.parametrize("verb", WORK)


@pytest.fixture
def terminal(capsys, monkeypatch):
    def watch(delay):
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        monkeypatch.setattr(progress, "DELAY", delay)

    return watch


@each
def test_long_work_shows_one_bar(verb, terminal, capsys):
    terminal(delay=0)
    WORK[verb]()
    (line,) = capsys.readouterr().err.removesuffix("\n").split("\n")
    counted = "300/300" if verb in ("search", "local", "sweep") else r"^[1-9]\d* states"
    assert re.search(counted, line.split("\r")[-1])


@pytest.mark.parametrize("verb", ["search", "sweep", "branches"])
def test_short_work_prints_nothing(verb, terminal, capsys):
    terminal(delay=1e6)
    WORK[verb]()
    assert capsys.readouterr() == ("", "")


def test_nothing_goes_into_a_log(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    WORK["search"]()
    assert capsys.readouterr() == ("", "")


@pytest.fixture
def widgets(terminal, monkeypatch):
    """Those that are made, with the bar of a notebook."""
    made = []
    monkeypatch.setattr(tqdm.auto, "tqdm", tqdm.notebook.tqdm)
    ipywidgets.Widget.on_widget_constructed(made.append)
    yield made
    ipywidgets.Widget.on_widget_constructed(None)


@pytest.mark.parametrize("verb", ["search", "sweep", "branches"])
@pytest.mark.parametrize(("delay", "bars"), [(1e6, 0), (0, 1)])
def test_a_notebook_gets_widgets_only_for_a_bar_that_is_shown(verb, delay, bars, terminal, widgets):
    terminal(delay)
    WORK[verb]()
    assert sum(isinstance(widget, ipywidgets.FloatProgress) for widget in widgets) == bars
    assert bool(widgets) == bool(bars)


def test_a_bar_that_appears_late_counts_the_work_and_the_time_before_it(terminal, capsys):
    terminal(delay=1e6)
    with progress.progress_bar(None, 10, "points", initial=1) as bar:
        bar.update(2)
        time.sleep(1)
        terminal(delay=0)
        bar.update(3)
    assert re.search(r"6/10 \[(?!00:00)", capsys.readouterr().err.split("\r")[-1])


@pytest.fixture
def keyboard():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@each
def test_ctrl_c_in_a_callback_of_the_garbage_collector_is_not_lost(verb, monkeypatch, keyboard):
    def press(*_):
        gc.callbacks.remove(press)
        signal.raise_signal(signal.SIGINT)

    def endless(*_):
        gc.callbacks.append(press)
        gc.collect(0)
        for _ in range(1000):
            time.sleep(0.01)
        pytest.fail("it went on")

    monkeypatch.setattr(concrete, "run_now", endless)
    with pytest.raises(KeyboardInterrupt):
        WORK[verb]()
