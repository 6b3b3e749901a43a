"""Pupillometry from records: cleaned pupil traces, blinks, light reflexes, and their averages over a study."""
