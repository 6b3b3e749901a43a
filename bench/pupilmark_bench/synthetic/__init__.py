"""Synthetic clips with known ground truth."""
