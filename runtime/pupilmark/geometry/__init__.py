"""Landmark schemas, points, ellipses, crops and network input specifications."""
