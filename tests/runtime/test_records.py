import csv
import io
import json
import re
import shutil
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from pupilmark import Landmarker
from pupilmark.geometry.points import points_to_xy
from pupilmark.inference.settings import PACKAGE_VERSION, Settings, compute_model_id
from pupilmark.model import SHIPPED_MODELS_DIRECTORY, Model
from pupilmark.outputs.frame_result import FrameResult
from pupilmark.outputs.record_schema import FaceRecord, FrameRecord
from pupilmark.outputs.records import CsvEncoder, create_record, encode_json_line
from pupilmark.sources.base import Frame
from pupilmark_dataset.schema_files import load_schema
from support.paths import ROOT

UNKNOWN_STATE = {"open": None, "openness": None}


def create_result(image, faces=(), **fields):
    return FrameResult("a.jpg", Frame(image, image.view), list(faces), **fields)


def encode_json(result):
    return json.loads(encode_json_line(create_record(result)))


def encode_csv(result, **options):
    encoder = CsvEncoder(**options)
    return list(csv.DictReader(io.StringIO((encoder.header + encoder.encode(result)).decode())))


def flatten_record(value, prefix=""):
    """Yield the (CSV column, cell) pairs of a part of a JSON record."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten_record(item, f"{prefix}_{key}" if prefix else key)
    elif value is not None:
        yield prefix, str(int(value) if isinstance(value, bool) else value)


@pytest.fixture(scope="module")
def measured_result(portrait):
    landmarker = Landmarker(pupils=True, iris_mm=12)
    return create_result(portrait, landmarker.detect(portrait), settings=landmarker.settings)


def test_record_has_the_box_and_pose_of_the_face(portrait, face):
    (face_record,) = encode_json(create_result(portrait, [face]))["faces"]
    assert face_record["box"] == pytest.approx(face.box, abs=0.005)
    assert face_record["pose"] == pytest.approx(face.pose._asdict(), abs=0.005)


def test_record_states_the_frame_size_and_settings(measured_result):
    record = encode_json(measured_result)
    assert (record["version"], record["frame_width"], record["frame_height"]) == (1, 512, 600)
    assert record["settings"].items() >= {"model": "default", "pupils": True, "iris_mm": 12, "box": None}.items()


def test_csv_has_the_values_of_the_json_record(measured_result):
    record = encode_json(measured_result)
    (face,) = record.pop("faces")
    record |= {"face_id": face["id"], "score": face["score"], "pose": face["pose"]}
    record |= {"box": dict(zip(("x", "y", "width", "height"), face["box"], strict=True))}
    record |= {name: dict(zip(("x", "y", "confidence"), row, strict=True)) for name, row in face["landmarks"].items()}
    record |= {f"{side}_eye": eye for side, eye in face["eyes"].items()}
    (row,) = encode_csv(measured_result, pupils=True)
    assert {column: cell for column, cell in row.items() if cell != ""} == dict(flatten_record(record))


def test_frame_without_a_face_still_states_its_settings_in_csv(portrait, landmarker):
    (row,) = encode_csv(create_result(portrait, settings=landmarker.settings))
    assert (row["face_id"], row["frame_width"], row["settings_model"]) == ("", "512", "default")


def test_unknown_state_is_null_in_json_and_empty_in_csv(portrait, face):
    result = create_result(
        portrait, [replace(face, eyes={"right": UNKNOWN_STATE, "left": {"open": False, "openness": 0}})]
    )
    assert encode_json(result)["faces"][0]["eyes"]["right"] == UNKNOWN_STATE
    (row,) = encode_csv(result)
    assert (row["right_eye_open"], row["right_eye_openness"], row["left_eye_open"]) == ("", "", "0")


def test_close_up_of_one_eye_has_eye_and_no_side(portrait, measured_result):
    result = create_result(portrait, eye=measured_result.faces[0].eyes["left"])
    assert encode_json(result).keys() & {"eye", "eyes"} == {"eye"}
    assert [(row["eye_side"], row["eye_open"]) for row in encode_csv(result, eye=True)] == [("", "1")]


def test_close_up_of_both_eyes_has_eyes_and_a_row_for_each(portrait, measured_result):
    eyes = measured_result.faces[0].eyes
    result = create_result(portrait, eyes=eyes)
    assert encode_json(result).keys() & {"eye", "eyes"} == {"eyes"}
    rows = encode_csv(result, eye=True)
    assert {row["eye_side"]: float(row["eye_openness"]) for row in rows} == {
        side: eye["openness"] for side, eye in eyes.items()
    }


def test_csv_columns_follow_the_schema(portrait, face):
    schema = load_schema("ibug68")
    face = replace(face, points=points_to_xy(schema.template * 80 + 250 + 200j), confidence=np.ones(68), schema=schema)
    (row,) = encode_csv(create_result(portrait, [face]), schema=schema)
    assert [float(row[f"{name}_y"]) for name in schema.names] == pytest.approx(face.points[:, 1], abs=0.001)
    assert float(row["pose_pitch"]) == pytest.approx(face.pose.pitch, abs=0.005)


@pytest.fixture(scope="module")
def copied_model_result(portrait, tmp_path_factory):
    directory = tmp_path_factory.mktemp("patient-name") / "=model"
    shutil.copytree(SHIPPED_MODELS_DIRECTORY / "fast", directory)
    return create_result(portrait, settings=Landmarker(directory, box=np.array([-5, 90, 200, 240])).settings)


def test_settings_omit_the_models_path(copied_model_result):
    assert encode_json(copied_model_result)["settings"]["model"] == "=model"
    assert "patient-name" not in json.dumps(encode_json(copied_model_result))


def test_settings_are_not_spreadsheet_formulas(copied_model_result):
    (row,) = encode_csv(copied_model_result)
    assert (row["settings_model"], row["settings_box"]) == ("./=model", "[-5.0, 90.0, 200.0, 240.0]")


def test_model_id_depends_on_the_graphs_and_not_on_the_name(copied_model_result, landmarker):
    assert copied_model_result.settings.model_id == compute_model_id(Model.open("fast"), "cpu")
    assert copied_model_result.settings.model_id != landmarker.settings.model_id


def test_package_version_is_that_of_pyproject():
    assert f'\nversion = "{PACKAGE_VERSION}"\n' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("struct", [FrameRecord, FaceRecord, Settings])
def test_reference_names_every_key(struct):
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "records.md").read_text()))
    assert {field.name for field in msgspec.structs.fields(struct)} <= documented
