"""The `pupilmark` logger. The CLI sends its records to standard error."""

import logging

log = logging.getLogger("pupilmark")
