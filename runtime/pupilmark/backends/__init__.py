"""Inference backends. Each implements `base.Backend`, which loads a graph and returns a `base.Runner`."""
