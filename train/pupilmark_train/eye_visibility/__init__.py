"""Trains the classifier that decides whether an eye is visible: `python -m pupilmark_train.eye_visibility`."""
