"""The Newton method, the global search and the implicit derivatives."""
