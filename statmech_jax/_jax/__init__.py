"""What only JAX makes necessary: programs, compilation, blocks and derivative rules."""
