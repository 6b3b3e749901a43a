"""The head template at a known pose."""

import numpy as np
from scipy.spatial.transform import Rotation

from pupilmark.geometry.pose import list_template_points
from pupilmark.geometry.schema import DEFAULT_SCHEMA


def project_head(yaw, pitch, roll, schema=DEFAULT_SCHEMA):
    """Return the (n,) landmarks in interpupillary distances. Those that the template lacks lie in the pupils' plane."""
    positions = np.stack([schema.template.real, schema.template.imag, np.zeros(len(schema.names))], axis=1)
    for role, values in list_template_points().items():
        positions[schema.role_indices.get(role, [])] = values[:3]
    x, y, _ = Rotation.from_euler("xyz", [pitch, yaw, roll], degrees=True).apply(positions).T
    return x + 1j * y
