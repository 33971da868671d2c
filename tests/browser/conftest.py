"""The built site, served under a sub-path, and a Chromium page."""

import functools
import os
import shutil
import threading
from contextlib import ExitStack
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from sitebuild.lessons import BUILD


def missing(reason):
    """Skip a user's run, but never CI's."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture(scope="session")
def site_folder():
    folder = Path(os.environ.get("SITE_DIR") or BUILD / "html")
    if not (folder / "index.html").exists():
        missing("the site is not built: run `make html` first")
    return folder.absolute()


@pytest.fixture(scope="session")
def site(site_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    (root / "course").symlink_to(site_folder)
    handler = functools.partial(QuietHandler, directory=root)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/course/"
        server.shutdown()


@pytest.fixture(scope="package")
def browser():
    names = [os.environ.get("CHROMIUM", ""), "chromium", "google-chrome", "chromium-browser"]
    path = next(filter(None, map(shutil.which, names)), None)
    if not path:
        missing("no Chromium: install it, or set CHROMIUM to its path")
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture(scope="package")
def tab(browser):
    """One tab serves all tests, because a new one takes longer than most of them."""
    tab = browser.new_page()
    tab.set_default_timeout(60_000)
    return tab


@pytest.fixture
def page(tab):
    tab.set_viewport_size({"width": 1280, "height": 800})
    tab.emulate_media(color_scheme="light")
    yield tab
    tab.unroute_all(behavior="ignoreErrors")
    tab.goto("about:blank")


@pytest.fixture
def listen(page):
    """``page.on``, until the test ends."""
    with ExitStack() as stack:

        def listen(event, handler):
            page.on(event, handler)
            stack.callback(page.remove_listener, event, handler)

        yield listen
