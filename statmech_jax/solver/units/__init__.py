"""The units in which a model's order parameters and f are of order 1."""
