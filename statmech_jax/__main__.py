"""`python -m statmech_jax` is the `statmech-jax` command."""

from statmech_jax.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
