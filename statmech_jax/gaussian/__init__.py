"""Averages over normal variables, their rules, and the special functions that they meet."""
