"""Draws view.png again, from a scripted session."""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support import showcase
from support.browser import chromium
from support.user import User

with tempfile.TemporaryDirectory() as folder:
    user, path = User(Path(folder)), Path(folder, "page.html")
    user.project = user.project.rename(user.project.with_name("invoices"))
    showcase.record(user)
    user.run("view", "-o", path).expect()
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1180, "height": 1400}, device_scale_factor=1.5)
        page.goto(path.as_uri())
        end = page.locator("article.prompt").last.bounding_box()["y"]
        page.set_viewport_size({"width": 1180, "height": int(end) + 10})
        page.screenshot(path=Path(__file__).with_name("view.png"))
