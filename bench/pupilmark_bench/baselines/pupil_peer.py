"""Runs Pupil Labs' 2D detector in the peers' own Python environment, so this file must not import pupilmark.

Arguments: a .npz file of grayscale images, and a JSON list of detector settings. Prints JSON: for each setting and
image, the pupil's major axis in pixels and the detector's confidence.
"""

import json
import sys

import cv2
import numpy as np


def main(images_path: str, settings_json: str) -> None:
    from pupil_detectors import Detector2D

    images, results = list(np.load(images_path).values()), []
    for setting in json.loads(settings_json):
        zoom, stretch_contrast, measurements = setting.pop("zoom"), setting.pop("stretch"), []
        for image in images:
            if stretch_contrast:  # the detector's thresholds are absolute gray levels, and these images are dark
                low, high = np.percentile(image, [0.5, 95])
                image = ((image - low) * (200 / max(high - low, 1))).clip(0, 255).astype(np.uint8)
            # A reused detector would use the previous image's pupil as a prior.
            result = Detector2D(setting).detect(
                cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
            )
            measurements.append([max(result["ellipse"]["axes"]) / zoom, result["confidence"]])
        results.append(measurements)
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
