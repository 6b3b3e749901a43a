"""Skips a test whose program or data is missing, or fails it if PUPILMARK_NO_SKIPS is set."""

import os

import pytest


def skip_unless(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("PUPILMARK_NO_SKIPS") else pytest.skip)(reason)
