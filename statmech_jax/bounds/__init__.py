"""Bounds on a traced program over a whole region, by ball arithmetic."""
