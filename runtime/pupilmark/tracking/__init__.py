"""Tracking of faces across the frames of a video."""
