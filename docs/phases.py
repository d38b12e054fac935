"""Draws phases.png, the picture on the first page."""

from pathlib import Path

from matplotlib import pyplot as plt

import statmech_jax as sm

figure, axes = plt.subplots(figsize=(5.2, 3.6), layout="constrained")
plane = sm.phase_diagram(sm.classics.sk(), {"J0": (0, 2), "T": (0.2, 1.8)})
plane.plot(ax=axes)
for name, at in {
    "paramagnet": (0.6, 1.3),
    "spin glass": (0.5, 0.6),
    "ferromagnet": (1.6, 0.8),
}.items():
    axes.text(*at, name, ha="center")
axes.set(xlabel="$J_0$", ylabel="$T$", title="SK model, from its free energy alone")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=130)
