"""Latency, memory, power and jitter."""
