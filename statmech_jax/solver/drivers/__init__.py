"""The two ways to run the method, and the choice between them."""
