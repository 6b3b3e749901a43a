"""Rendered eyes, and warps of real eyes."""
