"""File paths and a live GStreamer source that several tests share."""

from pathlib import Path

from pupilmark.verification.sample_inputs import PORTRAITS

ROOT = Path(__file__).parents[2]
SHIPPED_RANGES = ROOT / "calib/pupilmark_calib/shipped/edge.json"
RTSP_SERVER = Path(__file__).with_name("rtsp_server.py")
PORTRAIT = PORTRAITS[0].path
LIVE_PORTRAIT = f"gst:filesrc location='{PORTRAIT}' ! jpegdec ! imagefreeze is-live=true ! video/x-raw,framerate=30/1"
