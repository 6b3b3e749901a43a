"""Graph passes, one transformation per module."""
