"""Labeled faces and eyes: annotation readers, synthetic eyes, model labeling and error metrics."""
