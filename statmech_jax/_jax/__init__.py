"""What only JAX makes necessary: programs, compilation, blocks, derivative rules and fusion."""
