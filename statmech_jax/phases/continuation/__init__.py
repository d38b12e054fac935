"""What all continuation stands on: the potential, its geometry, and the corrector."""
