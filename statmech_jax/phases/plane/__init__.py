"""The lines of transitions in a plane of two controls."""
