"""Face detection, landmark prediction and pupil measurement in one image."""
