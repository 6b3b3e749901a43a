"""Landmark schemas, and the models and faces that carry them."""

import pickle
from typing import get_args

import numpy as np
import pytest

from pupilmark import Landmarker, PupilmarkError
from pupilmark.geometry.crop import Crop, compute_pupil_distance, get_crop_template
from pupilmark.geometry.network_kinds import KIND_TRAITS, NetworkKind
from pupilmark.geometry.schema import (
    DEFAULT_SCHEMA,
    FIVE_POINT_SCHEMA,
    LANDMARK_INDEX,
    MIRROR_INDICES,
    NAMES,
    PUPIL_ROLES,
    LandmarkSchema,
)
from pupilmark.verification.sample_inputs import PORTRAITS
from pupilmark_dataset.schema_files import load_schema

IBUG_SCHEMA = load_schema("ibug68")
JAW_SCHEMA = LandmarkSchema.from_template({"right_jaw": -1 + 0.8j, "chin": 1.8j, "left_jaw": 1 + 0.8j}, "jaw")
SCHEMAS = pytest.mark.parametrize(
    "schema",
    [DEFAULT_SCHEMA, FIVE_POINT_SCHEMA, IBUG_SCHEMA, load_schema("wflw98"), JAW_SCHEMA],
    ids=lambda schema: schema.name,
)


@SCHEMAS
def test_mirror_indices_reflect_the_template(schema):
    np.testing.assert_allclose(schema.template[schema.mirror_indices], -schema.template.conjugate())


def test_mirror_indices_swap_left_and_right_names():
    opposite = {"left": "right", "right": "left"}
    mirrored_names = ["_".join(opposite.get(word, word) for word in name.split("_")) for name in NAMES]
    assert [LANDMARK_INDEX[name] for name in mirrored_names] == MIRROR_INDICES


@SCHEMAS
def test_template_has_a_pupil_distance_of_one(schema):
    assert compute_pupil_distance(50j * schema.template, schema) == pytest.approx(50, rel=0.02)


@SCHEMAS
def test_face_crop_contains_the_template_with_a_margin(schema):
    assert np.abs(get_crop_template(schema).view(float)).max() < 0.4


@SCHEMAS
def test_standard_crop_converts_to_the_schema_crop_of_the_same_face(schema):
    standard_crop, crop = (
        Crop.from_landmarks(7 + (30 + 9j) * each.template, each) for each in (DEFAULT_SCHEMA, schema)
    )
    assert standard_crop.to_schema_crop(schema).get_distance(crop) < 1e-9


@SCHEMAS
def test_schema_keeps_its_identity_when_pickled(schema):
    assert pickle.loads(pickle.dumps(schema)) is schema


def test_ibug_eye_centers_are_the_means_of_its_six_point_outlines():
    assert [sorted(indices) for indices in IBUG_SCHEMA.eye_center_indices] == [[*range(36, 42)], [*range(42, 48)]]


def test_missing_roles_are_named():
    with pytest.raises(PupilmarkError, match=r"pupils needs the landmarks right_pupil, left_pupil, .* ibug68 lacks"):
        IBUG_SCHEMA.require_roles(PUPIL_ROLES, "pupils")


@SCHEMAS
def test_crop_is_recovered_from_template_landmarks(schema):
    crop = Crop(120 + 80j, 90 + 20j)
    points = crop.center + crop.side * get_crop_template(schema)
    assert Crop.from_landmarks(points, schema).get_distance(crop) < 1e-9


@pytest.mark.parametrize(("model", "expected"), [("default", DEFAULT_SCHEMA), ("lowres", FIVE_POINT_SCHEMA)])
def test_face_has_the_model_schema(model, expected, portrait):
    (face,) = Landmarker(model, "cpu").detect(portrait, PORTRAITS[0].box)
    assert face.schema is expected


def test_every_network_kind_has_traits():
    assert set(KIND_TRAITS) == set(get_args(NetworkKind))
