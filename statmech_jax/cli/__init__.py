"""The `statmech-jax` command."""

from statmech_jax.cli.commands import main

__all__ = ["main"]
