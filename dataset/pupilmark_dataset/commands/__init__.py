"""The `pupilmark data` and `pupilmark label` commands."""
