"""The proportions of a typical eye, and of the eye network's input crop."""

DEFAULT_IRIS_MM = 11.7
IRIS_IN_PUPIL_DISTANCES = 0.19
EYE_CROP_SIDE_IN_IRISES = 1.6
