"""Peer tools that the benchmark compares with pupilmark, behind a common interface."""
