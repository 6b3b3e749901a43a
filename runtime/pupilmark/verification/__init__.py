"""Numerical comparison of two implementations of a network, and the inputs for it."""
