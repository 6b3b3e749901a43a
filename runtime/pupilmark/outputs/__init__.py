"""Result outputs: records, annotated images and video, eye crops and the browser preview."""
