"""Accuracy of a model on labeled data."""
