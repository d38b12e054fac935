"""Random models, solved and compared with truths that share no code with the solver."""
