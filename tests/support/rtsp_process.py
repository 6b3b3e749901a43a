"""Starts rtsp_server.py in a subprocess."""

import subprocess
from contextlib import contextmanager
from typing import NamedTuple

from pupilmark.sources import gstreamer
from support.paths import PORTRAIT, RTSP_SERVER
from support.requirements import skip_unless

PASSWORD = "hunter2"


class RtspServer(NamedTuple):
    process: subprocess.Popen
    port: int

    def get_url(self, password=PASSWORD):
        return f"rtsp://admin:{password}@127.0.0.1:{self.port}/camera"

    @property
    def redacted_url(self):
        return f"rtsp://***@127.0.0.1:{self.port}/camera"


@contextmanager
def serve_rtsp(port=0, image=PORTRAIT, fps=30):
    """Yield a server that streams the JPEG file `image` on loopback."""
    skip_unless(gstreamer.has_element("openh264enc"), "needs GStreamer with its bad plugins")
    command = ["/usr/bin/python3", RTSP_SERVER, image, str(port), "admin", PASSWORD, str(fps)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = process.stdout.readline().strip()
            skip_unless(port, "needs python3-gi and gir1.2-gst-rtsp-server-1.0")
            yield RtspServer(process, int(port))
        finally:
            process.kill()
