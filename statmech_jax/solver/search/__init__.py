"""From many starts to the equilibrium."""
