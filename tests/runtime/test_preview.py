"""The browser preview of `pupilmark run --preview`."""

import http.client
import re
import shutil
import signal
import subprocess
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from pupilmark.sources import gstreamer
from support.cli import COMMAND, get_error_line, invoke_pupilmark
from support.paths import LIVE_PORTRAIT
from support.requirements import skip_unless
from support.rtsp_process import PASSWORD, serve_rtsp

MARKUP = "<b>bold</b>"


@contextmanager
def run_preview(*sources):
    """Yield a live run's process and its preview port. The default source's name contains MARKUP."""
    skip_unless(gstreamer.has_element("imagefreeze"), "needs GStreamer with its good plugins")
    sources = sources or [f"{LIVE_PORTRAIT} ! identity name={MARKUP}"]
    arguments = [COMMAND, "run", *sources, "--preview", "--preview-address", "0"]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("preview"))
            yield process, int(re.fullmatch(r"preview: http://127\.0\.0\.1:(\d+)/\n", line)[1])
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def preview_port():
    with run_preview() as (_, port):
        yield port


@pytest.fixture(scope="module")
def browser():
    skip_unless(shutil.which("chromium"), "needs chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@contextmanager
def open_preview_page(browser, port):
    with closing(browser.new_page()) as page:
        page.goto(f"http://127.0.0.1:{port}/")
        expect(page.locator(".status").first).to_contain_text("1 face")
        yield page


@pytest.fixture(scope="module")
def page(browser, preview_port):
    with open_preview_page(browser, preview_port) as page:
        yield page


@pytest.mark.parametrize(("host", "expected_status"), [("localhost", 200), ("rebound.example", 403)])
def test_only_loopback_host_header_is_accepted(preview_port, host, expected_status):
    with closing(http.client.HTTPConnection("127.0.0.1", preview_port)) as connection:
        connection.request("GET", "/view", headers={"Host": f"{host}:{preview_port}"})
        assert connection.getresponse().status == expected_status


def test_port_in_use_is_an_error(preview_port):
    result = invoke_pupilmark("run", LIVE_PORTRAIT, "--preview", "--preview-address", preview_port, status=1)
    assert "choose another --preview-address" in get_error_line(result)


def test_page_updates_with_new_frames(page):
    status = page.locator(".status")
    expect(status).not_to_have_text(status.inner_text())


@pytest.mark.parametrize(("selector", "width"), [(".image", 512), (".right img", 256), (".left img", 256)])
def test_page_shows_image(page, selector, width):
    expect(page.locator(selector)).to_have_js_property("naturalWidth", width)


def test_page_shows_eye_state(page):
    expect(page.locator(".left")).to_contain_text("left eye: open")


def test_page_escapes_markup_in_source_name(page):
    expect(page.locator("h2")).to_contain_text(MARKUP)


def test_page_reports_that_run_has_stopped(browser):
    with run_preview() as (process, port), open_preview_page(browser, port) as page:
        process.terminate()
        expect(page.get_by_text("has stopped")).to_be_visible()


@pytest.fixture(scope="module")
def tiled_page(browser):
    """The page of a run on three cameras: one that runs, one that a test suspends, and one with a wrong password."""
    with serve_rtsp(fps=5) as running, serve_rtsp(fps=5) as suspended:
        urls = [running.get_url(), suspended.get_url(), running.get_url(f"wrong{PASSWORD}")]
        with run_preview(*urls) as (_, port), open_preview_page(browser, port) as page:
            expect(page.locator(".status").nth(1)).to_contain_text("1 face")
            suspended.process.send_signal(signal.SIGSTOP)
            expect(page.locator(".status").nth(1)).to_contain_text("No new frames")
            yield SimpleNamespace(page=page, port=port, names=[running.redacted_url, suspended.redacted_url])


@pytest.mark.slow
def test_each_camera_has_a_tile_in_argument_order(tiled_page):
    expect(tiled_page.page.locator("h2")).to_have_text([*tiled_page.names, f"{tiled_page.names[0]} (2)"])


@pytest.mark.slow
def test_tile_updates_while_another_camera_is_stalled(tiled_page):
    status = tiled_page.page.locator(".status").first
    expect(status).to_contain_text("1 face")
    expect(status).not_to_have_text(status.inner_text())


@pytest.mark.slow
def test_tile_reports_failed_camera(tiled_page):
    expect(tiled_page.page.locator(".status").nth(2)).to_contain_text("This camera failed")


@pytest.mark.slow
def test_page_and_its_data_hold_no_password(tiled_page):
    view_text = tiled_page.page.request.get(f"http://127.0.0.1:{tiled_page.port}/view").text()
    assert "rtsp://" in view_text
    assert PASSWORD not in view_text + tiled_page.page.content()
