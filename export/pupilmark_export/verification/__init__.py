"""Checks of a compiled graph: its drift from PyTorch, and its target's constraints."""
