"""The curves of stationary points along one control, and the equilibrium among them."""
