import pickle

import cv2
import numpy as np
import pytest

from pupilmark import Face, Landmarker, draw_faces, eye_region
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.points import points_to_xy, xy_to_points
from pupilmark.geometry.pose import fit_head_to_labels
from pupilmark.geometry.schema import DEFAULT_SCHEMA, FIVE_POINT_SCHEMA, LANDMARK_INDEX, LandmarkSchema
from pupilmark_dataset.schema_files import load_schema
from pupilmark_dataset.synthesis.eye_warps import close_eyelid, shift_gaze
from support.heads import project_head

SCHEMAS = [DEFAULT_SCHEMA, FIVE_POINT_SCHEMA, load_schema("ibug68"), load_schema("wflw98")]
BROW_SCHEMA = LandmarkSchema.from_template({"right_brow": -0.5 - 0.3j, "left_brow": 0.5 - 0.3j, "chin": 1.7j})


def create_face(points, schema=DEFAULT_SCHEMA, **fields):
    return Face(0, 1.0, points_to_xy(100 * points + 300 + 200j), np.ones(len(points)), {}, schema, **fields)


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.name)
def test_pose_recovers_any_rotation(schema):
    for angles in np.random.default_rng(0).uniform(-1, 1, (50, 3)) * (85, 70, 179):
        assert create_face(project_head(*angles, schema), schema).pose == pytest.approx(angles, abs=1e-6)


@pytest.mark.parametrize(("shift", "angle"), [(0.2, "yaw"), (-0.2j, "pitch")], ids=["right", "up"])
def test_angle_is_positive_when_the_nose_points_right_or_up_in_the_image(shift, angle):
    points = project_head(0, 0, 0)
    points[LANDMARK_INDEX["nose_tip"]] += shift
    assert getattr(create_face(points).pose, angle) > 5


@pytest.mark.parametrize("degrees", [-40, 25])
def test_clockwise_image_rotation_adds_only_to_the_roll(landmarker, portrait, face, degrees):
    matrix = cv2.getRotationMatrix2D((256, 230), -degrees, 1)  # OpenCV's angles are counterclockwise
    (rotated,) = landmarker.detect(cv2.warpAffine(portrait, matrix, (512, 600)))
    assert np.subtract(rotated.pose, face.pose) == pytest.approx((0, 0, degrees), abs=2)


def test_mirror_gives_the_subjects_own_pose_and_the_images_own_box():
    points = project_head(30, -10, 140)
    direct = create_face(points)
    mirrored = create_face(-points.conjugate(), mirror=True)
    assert mirrored.pose == pytest.approx((30, -10, 140))
    assert mirrored.box.x + mirrored.box.width - 1 == pytest.approx(600 - direct.box.x)
    assert mirrored.box[1:] == pytest.approx(direct.box[1:])


def test_mirrored_landmarker_reports_the_pose_of_the_unmirrored_image(landmarker, portrait):
    image = cv2.warpAffine(portrait, cv2.getRotationMatrix2D((256, 230), -20, 1), (512, 600))
    (mirrored,) = Landmarker(mirror=True).detect(image[:, ::-1])
    assert mirrored.pose == pytest.approx(landmarker.detect(image)[0].pose, abs=4)


def test_gaze_and_blinks_do_not_change_the_pose(landmarker, portrait, face):
    image, points = portrait.copy(), xy_to_points(face.points)
    for side in range(2):
        shift_gaze(image, points, side, 0.35)
        close_eyelid(image, points, side, 0.7)
    assert landmarker.detect(image)[0].pose == pytest.approx(face.pose, abs=2)


def test_labels_with_missing_points_have_a_pose():
    points = project_head(-35, 10, 5)
    points[:4] = points[LANDMARK_INDEX["mouth_left"]] = np.nan
    assert fit_head_to_labels(points, DEFAULT_SCHEMA).get_pose(mirror=False) == pytest.approx((-35, 10, 5))


@pytest.mark.parametrize("points", [np.zeros(17, complex), np.arange(17) * (1 + 2j)], ids=["coincident", "collinear"])
def test_degenerate_landmarks_have_no_pose_and_a_finite_box(points):
    face = create_face(points)
    assert face.pose is None
    assert np.isfinite(face.box).all()


@pytest.mark.parametrize("mirror", [False, True])
def test_schema_without_a_nose_has_a_face_box_and_no_pose(mirror):
    points = -BROW_SCHEMA.template.conjugate() if mirror else BROW_SCHEMA.template
    face = create_face(points, BROW_SCHEMA, mirror=mirror)
    assert face.pose is None
    assert face.box == pytest.approx(create_face(project_head(0, 0, 0)).box, abs=1)


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.name)
def test_box_contains_the_landmarks(schema):
    for angles in np.random.default_rng(0).uniform(-1, 1, (30, 3)) * (85, 60, 180):
        face = create_face(project_head(*angles, schema), schema)
        x, y, width, height = face.box
        assert (face.points >= (x, y)).all() and (face.points <= (x + width - 0.999, y + height - 0.999)).all()


def test_box_spans_the_portrait_from_forehead_to_chin(face):
    x, y, width, height = face.box
    assert (x, y, x + width, y + height) == pytest.approx((175, 120, 355, 335), abs=18)


def test_box_is_clipped_to_the_image(landmarker, portrait):
    (face,) = landmarker.detect(portrait[:310, 190:])
    assert (face.box.x, face.box.y + face.box.height) == pytest.approx((0, 310))


def test_box_finds_the_same_face_again(landmarker, portrait, face):
    (found,) = landmarker.detect(portrait, box=face.box)
    assert found.points == pytest.approx(face.points, abs=2)


def test_face_keeps_its_box_and_pose_when_pickled(face):
    copy = pickle.loads(pickle.dumps(face))
    assert (copy.box, copy.pose) == (face.box, face.pose)


@pytest.mark.parametrize("schema", [*SCHEMAS, BROW_SCHEMA], ids=lambda schema: schema.name)
def test_every_landmark_of_a_schema_is_drawn(schema):
    face = create_face(schema.template, schema)
    canvas = draw_faces(np.zeros((480, 640), np.uint8), [face])
    columns, rows = face.points.round().astype(int).T
    assert (canvas[rows, columns].max(axis=1) > 200).all()


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.name)
def test_eye_region_is_centered_on_the_eye_of_any_schema(schema):
    region = eye_region(np.zeros((480, 640), np.uint8), create_face(schema.template, schema), "left", size=65)
    assert region.to_frame @ (32, 32, 1) == pytest.approx((350, 200), abs=4)


def test_eye_region_names_the_landmarks_that_a_schema_lacks():
    with pytest.raises(PupilmarkError, match="needs the landmarks right_eye, left_eye"):
        eye_region(np.zeros((480, 640), np.uint8), create_face(BROW_SCHEMA.template, BROW_SCHEMA), "left")
