"""Evaluation, benchmarks, baselines, the papers' experiments and the demo."""
