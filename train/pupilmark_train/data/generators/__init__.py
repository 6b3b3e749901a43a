"""A sample generator for each task."""
