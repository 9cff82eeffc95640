"""Finding things on the page, and keeping one's place in it."""

import hashlib

import pytest

from support.browser import press, texts, view
from support.team import events_of
from support.user import shell

WIDE = {"viewport": {"width": 1280, "height": 720}}


def lead_events(user, kind=None):
    lead = next(log for log in user.logs() if b'"tasks_planned"' in log.read_bytes())
    return events_of(user, lead.stem, kind)


def shown_commands(page):
    return texts(page, "article:visible code.command")


def top_of(row):
    """Scrolling moves by whole pixels, so a row can come back a fraction away."""
    return pytest.approx(row.bounding_box()["y"], abs=1)


def test_each_step_of_a_plot_leads_to_its_own_request(visit, worked):
    page = visit(view(worked, "--no-redact", name="unredacted.html"), **WIDE)
    requests = lead_events(worked, "model_requested")

    for step, request in enumerate(requests):
        page.get_by_role("slider").first.focus()
        press(page, "Home", *["ArrowRight"] * step, "Enter", "i")
        page.get_by_role("button", name="Request").click()
        assert page.inner_text(".current .step").startswith(f"Step {step + 1}")
        assert f"Request #{request['seq']} of step {step + 1}:" in page.inner_text("#inspector")
    assert "wrote a summary" in page.inner_text(".current .step")
    with page.expect_download() as saving:
        page.get_by_role("button", name="Save").click()
    assert hashlib.sha256(saving.value.path().read_bytes()).hexdigest() == request["sha256"]


def test_the_state_of_a_call_is_the_state_after_it(visit, worked):
    page = visit(worked.page)
    page.locator("article.call", has_text="echo note").locator(".seq").click()

    assert page.inner_text(".paths").split() == ["app.py", "data", "notes.txt"]
    page.get_by_text("As they stood here").click()
    page.locator("#cards .card", has_text="notes.txt").locator(".diff").wait_for()


def test_a_link_to_something_that_does_not_exist_says_so(visit, worked):
    page = visit(worked.page)
    delta = lead_events(worked, "model_delta")[0]["seq"]
    for link, message in {
        "e9999": "There is no event 9999",
        "e0": "There is no event 0",
        f"e{delta}": "a streamed piece",
        "t3": "no task 3",
        "t1e999": "There is no event 999",
        "all&view=files&to=soon": "There is no event soon",
        "nowhere": "no place called",
    }.items():
        page.evaluate(f"location.hash = '{link}'")
        page.locator("#problem", has_text=message).wait_for()
        assert page.is_hidden("#inspector")


def test_the_summary_counts_and_leads_to_failures_edits_and_network_use(visit, worked):
    page = visit(worked.page)

    assert texts(page, ".figures li")[2:-1] == [
        "9 commands (2 failed)",
        "5 files changed",
        "1 edit by you",
        "2 network calls (1 blocked)",
        "2 approvals",
    ]
    page.get_by_text("2 failed").click()
    page.get_by_text("2 found").wait_for()
    assert [command[:10] for command in shown_commands(page)] == ["echo 'curl", "grep -r wa"]


def test_each_filter_leaves_its_rows_under_their_prompts(visit, worked):
    page = visit(worked.page)

    def filtered(name):
        page.locator("#tags button", has_text=name).click()
        found = page.inner_text("#timeline")
        page.click("#clear")
        return found

    assert "network blocked" in (found := filtered("Network")) and "echo online" in found
    assert "allowed by the user" in (found := filtered("Approvals")) and "denied by" in found
    assert "Edited by you" in (found := filtered("Your edits")) and "sed" not in found
    assert "stopped" in (found := filtered("Failed")) and "request was refused" in found
    page.locator("#outline button", has_text="kept.txt").click()
    assert texts(page, ".turn:visible") == [
        "Turn 2: Now line twenty-five",
        "Turn 5: Take a wrong turn",
    ]
    page.select_option("#file", "docs.md")
    assert shown_commands(page) == ["echo docs > docs.md"]
    assert "Task 1, implementer, in turn 3" in page.inner_text("#timeline")


def test_search_finds_all_that_the_page_shows(visit, worked):
    page = visit(worked.page)
    backend = lead_events(worked, "tool_started")[0]["confinement"]["backend"]

    for query, command in {
        backend: "echo online",
        "abandoned": "echo wrong",
        "walrus": "grep -r walrus",
        "failed": "grep -r walrus",
    }.items():
        page.fill("#search", query)
        assert any(shown.startswith(command) for shown in shown_commands(page)), query
    page.fill("#search", "row 700")
    output = page.locator("article:visible .output")
    assert 0.65 < output.evaluate("box => box.scrollTop / box.scrollHeight") < 0.7


def test_the_place_is_kept_by_the_panel_a_reload_back_and_the_keys(visit, worked):
    page = visit(worked.page, **WIDE)
    row = page.locator("article.call", has_text="mv app.py")
    page.locator("article.call", has_text="the needle").locator("summary").click()
    row.evaluate("row => scrollBy(0, row.getBoundingClientRect().top - 94)")
    press(page, "j")
    assert "mv app.py" in page.inner_text(".current")
    top = row.bounding_box()["y"]

    row.locator(".seq").click()
    assert top_of(row) == top
    page.get_by_role("button", name="Close").click()
    assert top_of(row) == top
    page.reload()
    assert top_of(row) == top and page.locator("article", has_text="row 1000").count() == 1
    row.locator(".seq").click()
    page.go_back()
    page.wait_for_selector("#inspector", state="hidden")
    assert top_of(row) == top


@pytest.mark.parametrize("way_back", ["link", "button"])
def test_the_theme_and_the_place_outlast_a_visit_to_a_subagent(visit, worked, way_back):
    page = visit(worked.page, color_scheme="light", **WIDE)
    press(page, "t")
    link = page.get_by_text("Open the subagent's work").first
    link.scroll_into_view_if_needed()
    top = link.bounding_box()["y"]

    link.click()
    page.get_by_text("← Fix line five").wait_for()
    page.reload()
    if way_back == "link":
        page.get_by_text("← Fix line five").click()
    else:
        page.go_back()

    link.wait_for()
    assert top_of(link) == top
    assert page.evaluate("getComputedStyle(document.documentElement).colorScheme") == "dark"


def test_a_long_session_keeps_its_place_too(visit, user):
    user.ask("go", [shell(*(f"echo {step} {n}" for n in range(30))) for step in range(8)])
    page = visit(view(user), **WIDE)
    row = page.locator("article.call", has_text="echo 6 15")
    row.locator(".seq").click()
    painted = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
    page.evaluate(painted)
    top = row.bounding_box()["y"]

    for act in (lambda: press(page, "Escape"), page.reload):
        act()
        page.evaluate(painted)
        assert top_of(row) == top
