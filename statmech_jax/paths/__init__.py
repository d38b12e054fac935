"""Paths in time: `evolve` and `iterate`."""
