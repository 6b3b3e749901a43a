"""An HTTP preview of the annotated frame and the eye crops, for aiming the camera of a headless device."""

import io
import threading
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from ipaddress import ip_address
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import urlsplit

import msgspec
from PIL import Image

from pupilmark.arrays import Pixels
from pupilmark.errors import wrap_errors
from pupilmark.eye_regions import eye_region
from pupilmark.geometry.crop import compute_pupil_distance
from pupilmark.geometry.points import xy_to_points
from pupilmark.log import log
from pupilmark.outputs.base import Output
from pupilmark.outputs.frame_result import FrameResult
from pupilmark.sources.base import Source
from pupilmark.sources.live import LiveSource

_PAGE_PATH = Path(__file__).parent.parent / "assets" / "preview.html"
_MAX_IMAGE_SIZE, _MAX_TILE_IMAGE_SIZE = 1280, 640
_EYE_CROP_SIZE = 256


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True


class _Tile:
    """Keeps only the newest result of `source`, and renders it only on request, once."""

    def __init__(self, source: Source, max_size: int) -> None:
        self.source, self._max_size = source, max_size
        self.result: FrameResult | None = None
        self.has_ended = False
        self._rendered_result: FrameResult | None = None
        self._frame_view: dict[str, Any] = {}

    def render_view(self) -> dict[str, Any]:
        source, result = self.source, self.result
        if result and result is not self._rendered_result:
            self._rendered_result, self._frame_view = result, _render_frame(result, self._max_size)
        is_retrying = isinstance(source, LiveSource) and source.connection_error is not None
        return self._frame_view | {"source": source.name, "has_ended": self.has_ended, "is_retrying": is_retrying}


class PreviewServer(Output):
    """Shows one tile for each camera in `sources`, or one tile for the current file."""

    def __init__(self, host: str, port: int, sources: Sequence[Source]) -> None:
        cameras = [source for source in sources if source.is_live]
        max_size = _MAX_TILE_IMAGE_SIZE if len(cameras) > 1 else _MAX_IMAGE_SIZE
        self._tiles = {source: _Tile(source, max_size) for source in cameras or sources[:1]}
        self._render_lock = threading.Lock()
        preview = self

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                status, content_type, body = preview._create_response(
                    urlsplit(self.path).path, self.headers.get("Host", "")
                )
                with suppress(ConnectionError):  # the tab was closed
                    self.send_response(status)
                    self.send_header("Content-Type", content_type)
                    self.send_header("Cache-Control", "no-store")
                    self.send_header("Cross-Origin-Resource-Policy", "same-origin")
                    self.end_headers()
                    self.wfile.write(body)

            def log_message(self, format: str, *args: Any) -> None:
                pass

        with wrap_errors(f"{host}:{port}", "the preview cannot listen here", advice="choose another --preview-address"):
            self._server = _Server((host, port), Handler)
        self._is_loopback_only = _is_loopback(str(self._server.server_address[0]))
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()
        warning = "" if self._is_loopback_only else " (anyone who can reach this address can watch)"
        log.info(f"preview: http://{host}:{self._server.server_address[1]}/{warning}")

    def write(self, source: Source, result: FrameResult) -> None:
        if source in self._tiles:
            self._tiles[source].result = result
        else:  # the next file replaces the previous one
            tile = _Tile(source, _MAX_IMAGE_SIZE)
            tile.result = result
            self._tiles = {source: tile}

    def end_source(self, source: Source) -> None:
        if source.is_live:
            self._tiles[source].has_ended = True

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _create_response(self, path: str, host: str) -> tuple[HTTPStatus, str, bytes]:
        # Prevents DNS rebinding: a web page could resolve its own host name to loopback and read the frames.
        if self._is_loopback_only and not _is_loopback(host.rpartition(":")[0].strip("[]") or host):
            return HTTPStatus.FORBIDDEN, "text/plain", b"Open this page as localhost or 127.0.0.1."
        if path == "/":
            return HTTPStatus.OK, "text/html; charset=utf-8", _PAGE_PATH.read_bytes()
        if path != "/view":
            return HTTPStatus.NOT_FOUND, "text/plain", b"Not found."
        with self._render_lock:
            views = [tile.render_view() for tile in self._tiles.values()]
        return HTTPStatus.OK, "application/json", msgspec.json.encode(views)


def _render_frame(result: FrameResult, max_size: int) -> dict[str, Any]:
    """Return the page's data for one frame. Images are JPEG bytes, which msgspec encodes as base64."""
    view: dict[str, Any] = {
        "frame": result.frame_index,
        "faces": len(result.faces),
        "close_up_eyes": result.eyes or ({"": result.eye} if result.eye else None),
        "image": _encode_jpeg(result.draw(), max_size),
    }
    for face in result.faces[:1]:
        if face.schema.eye_center_indices:
            view["pupil_distance"] = round(compute_pupil_distance(xy_to_points(face.points), face.schema))
        pixels = result.get_source_pixels()
        view["eyes"] = {
            side: {**eye, "image": _encode_jpeg(eye_region(pixels, face, side, _EYE_CROP_SIZE).pixels, max_size)}
            for side, eye in face.eyes.items()
        }
    return view


def _encode_jpeg(pixels: Pixels, max_size: int) -> bytes:
    image, encoded = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((max_size, max_size), Image.Resampling.BILINEAR)
    image.save(encoded, "JPEG", quality=85)
    return encoded.getvalue()


def _is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
