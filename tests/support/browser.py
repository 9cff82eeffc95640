"""Headless Chromium, wherever it is on PATH, and helpers for the pages that it shows."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET) as browser,
    ):
        yield browser


def in_thread(function, *arguments):
    """Run a session beside Playwright, which has an event loop running in this thread."""
    with ThreadPoolExecutor() as thread:
        return thread.submit(function, *arguments).result()


def view(user, *args, name="page.html"):
    path = user.root / name
    user.run("view", *args, "-o", path).expect()
    return path


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def unfold_all(page):
    page.evaluate("""() => {
        for (const row of document.querySelectorAll("article")) {
            row.focus();
            if (row.querySelector("details:not([open])")) {
                row.dispatchEvent(new KeyboardEvent("keydown", { key: "o", bubbles: true }));
            }
        }
    }""")
