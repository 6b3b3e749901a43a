"""The measurement scripts of the `make bench-*` targets."""
