"""Credential redaction. None of these tests opens a connection."""

import pytest

from pupilmark import PupilmarkError
from pupilmark.sources.factory import create_sources
from pupilmark.utils.credentials import redact_credentials
from support.cli import invoke_pupilmark

PASSWORDS = ["S3cret", *(f"S3c{character}ret" for character in "/@#?=&:;% !")]
URL_TEMPLATES = [
    "rtsp://admin:{}@camera:554/live",
    "rtsp:/admin:{}@camera",
    "admin:{}@camera/live",
    "//admin:{}@camera/live",
    "rtsp//admin:{}@camera/live",
    "rtsp://camera/live?loginuse=admin&loginpas={}",
    "rtsp://camera/live?x={}&channel=1",
    "rtsp://camera/user=admin&Password={}&channel=1",
    "rtsp://camera/user=admin_password={}_channel=1_stream=0.sdp",
    "rtsp://camera/live;sig={}",
    "camera/live?secret={}",
    'gst:rtspsrc location="rtsp://admin:{}@camera/live" ! decodebin',
    "gst:rtspsrc location=rtsp://admin:{}@camera/live ! decodebin",
    "gst:rtspsrc location=rtsp://camera user-pw='{}' ! decodebin",
]


@pytest.mark.parametrize("template", URL_TEMPLATES)
def test_password_is_redacted(template):
    for password in PASSWORDS:
        redacted = redact_credentials(template.format(password))
        assert "S3c" not in redacted
        assert "ret" not in redacted.replace("secret", "")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rtsp://admin:x@camera:554/live", "rtsp://***@camera:554/live"),
        ("rtsp://camera/live?channel=2&pw=x", "rtsp://camera/live?channel=2&***"),
        ("rtsp://admin:S3cret/live", "rtsp://admin:***"),
        ("rtsps://camera:7441/a1B2c3D4e5F6g7H8", "rtsps://camera:7441/***"),
        *((text, text) for text in ("rtsp://[::1]:554/live", "csi://0", "photo@2x.png", "a=1.png", "faces/img_?.jpg")),
    ],
)
def test_redaction_keeps_host_and_path(text, expected):
    assert redact_credentials(text) == expected


@pytest.mark.parametrize(
    ("command", "status"), [([], 2), (["trace"], 1), (["data"], 1), (["run", "a.jpg", "--out"], 2)]
)
def test_misplaced_url_is_redacted_in_the_error(command, status, tmp_path):
    result = invoke_pupilmark(*command, "rtsp://admin:S3cret@camera/live.sdp", status=status, cwd=tmp_path)
    assert "***@camera" in result.stderr
    assert "S3cret" not in result.stderr


def test_unset_environment_variable_is_named(monkeypatch):
    monkeypatch.delenv("CAMERA", raising=False)
    with pytest.raises(PupilmarkError, match="CAMERA is not set"):
        create_sources(["env:CAMERA"])
