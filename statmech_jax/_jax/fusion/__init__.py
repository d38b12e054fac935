"""Rewrites a function of many independent lanes so that XLA compiles it well for a CPU."""
