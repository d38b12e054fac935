"""Branches, transitions and phase diagrams, from the free energy alone."""
