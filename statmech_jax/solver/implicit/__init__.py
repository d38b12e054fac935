"""Derivatives of an equilibrium, from the implicit function theorem."""
