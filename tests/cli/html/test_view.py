import base64
import hashlib
import json
import re

import pytest

from refold.events import types as ev
from refold.runtime import Decision
from support import showcase
from support.approvals import NO, YES, command, turn
from support.browser import in_thread, press, texts, unfold_all, view
from support.foreign_logs import append_lines
from support.scripted_provider import HttpError, Patch, Reply, Shell
from support.strict_hosts import PNG
from support.user import DONE, KEY, User, shell

TOKEN = "ghp_" + "a1B2c3D4e5" * 3 + "F6g7H8"
MARKUP = (
    "</script><!--<script>document.title='x'</script><img src=x onerror=alert(1)>\x1b[31m\u202e"
)


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("showcase"))
    in_thread(showcase.record, user)
    return view(user)


def test_the_page_shows_turns_branches_markdown_diffs_and_plots(visit, shown):
    page = visit(shown)

    assert page.title().startswith("Some invoices are one cent short")
    assert texts(page, ".figures li")[:4] == [
        "2 turns",
        "11 steps",
        "6 commands (1 failed)",
        "2 files changed",
    ]
    assert texts(page, ".branch .prompt .typed") == ["Rename VAT and tidy up"]
    assert texts(page, ".prose td") == ["1.50", "1.78", "1.79"]
    assert "-from decimal import Decimal" in texts(page, ".diff .removed code")
    assert page.locator(".reasoning").count() == 2 and not page.locator(".reasoning[open]").count()
    assert texts(page, "figure .label") == ["Context", "Cache hits", "Cost"]


def test_the_keyboard_reaches_output_state_plots_and_the_other_theme(visit, shown):
    page = visit(shown, color_scheme="light")
    light = page.locator("#bar").screenshot()

    press(page, "j", "j", "j", "o")
    assert "FAILED (failures=1)" in page.inner_text(".current .output")
    press(page, "i")
    assert "1, working" in page.inner_text("#inspector")
    assert "no file" in page.inner_text("#inspector")
    press(page, "[", "Escape")
    assert page.is_hidden("#inspector")
    page.get_by_role("slider").first.focus()
    press(page, "End", "ArrowLeft", "ArrowRight")
    assert "10.3K tokens at step 11" in texts(page, "figcaption")[0]
    press(page, "Enter")
    assert "The tests still pass" in page.inner_text(".current")
    press(page, "t")
    assert page.locator("#bar").screenshot() != light


def test_search_finds_and_unfolds_text_that_was_folded(visit, shown):
    page = visit(shown)

    press(page, "/")
    page.keyboard.type("failed (FAILURES=1")

    assert page.inner_text("#found") == "1 found"
    assert "FAILED (failures=1)" in page.inner_text("#timeline")
    assert page.locator("article:visible").count() == 1
    press(page, "Escape")
    assert page.locator("article:visible").count() == page.locator("article").count()


@pytest.mark.parametrize(
    "place", ["", "#all&only=failed", "#all&view=files", "#all&view=files&show=whole", "#t1e1"]
)
def test_nothing_is_wider_than_a_phone(visit, shown, worked, place):
    page = visit(worked.page if place else shown, place, viewport={"width": 340, "height": 700})
    unfold_all(page)

    assert page.evaluate("document.documentElement.scrollWidth") == 340


@pytest.mark.parametrize("transport", ["responses", "chat", "messages"])
def test_each_request_is_rebuilt_byte_for_byte(visit, user, transport):
    odd = '😀 "quoted" \\ \x01\x7f\u2028 é ' * 5
    flood = "for i in 1 2; do yes '😀 line' | head -4000; sleep 0.2; done; echo 😀end"
    script = [Reply(odd, odd + "why", [Shell(flood)]), Reply(odd)]
    user.write("a.png", PNG)
    first = user.ask(f"@a.png {odd}", script, "--transport", transport).requests
    user.run("undo").expect()
    second = user.ask("again " + odd, [shell(f"echo '{odd}'"), DONE], "-c").requests
    page = visit(view(user, "--no-redact"))

    assert len(user.events("model_requested")) == len(first + second) == 4
    for event in user.events("model_requested"):
        page.evaluate(f"location.hash = 'e{event['seq']}'")
        page.get_by_text(f"#{event['seq']} model_requested").wait_for()
        page.get_by_role("button", name="Request").click()
        assert "matches" in page.inner_text(".verdict .chip")
    with page.expect_download() as saving:
        page.get_by_role("button", name="Save").click()
    assert saving.value.path().read_bytes() == second[-1].body


def test_calls_that_ran_side_by_side_keep_their_own_output(visit, user):
    user.write("last.txt", "the last\n")
    user.ask("go", [shell("seq 20000", "cat last.txt"), DONE])
    assert len(user.events("tool_output")) == 1
    page = visit(view(user))
    unfold_all(page)

    first, last = texts(page, ".output")
    assert first.startswith("1\n2\n") and first.endswith("20000\n") and last == "the last\n"


def test_each_approval_is_shown_with_who_gave_it_and_what_ran(visit, user):
    def record():
        edited = Decision(allowed=True, command="touch mine")
        turn(user, command("touch theirs"), command("ls"), answers=[edited, NO], permission="ask")
        turn(user, Reply("A plan."), answers=[YES], permission="plan", resume="last")

    in_thread(record)
    page = visit(view(user))

    assert texts(page, "code.command") == ["touch mine", "ls"]
    assert texts(page, ".card > .remark") == [
        "allowed by the user: command: touch theirs; the user changed it to: touch mine",
        "denied by the user: command: ls",
    ]
    assert "the plan" in page.inner_text("#timeline")


def test_a_key_that_only_the_settings_make_known_is_not_in_the_page(user):
    user.env["ACME_KEY"] = "quince-and-medlar"
    user.ask("go", [shell("echo $ACME_KEY"), DONE])
    user.configure('[providers.acme]\nbase_url = "http://acme.test"\nkey_variable = "ACME_KEY"')

    assert b"quince" in user.logged() and b"quince" not in view(user).read_bytes()


def test_even_unredacted_a_diff_shows_no_provider_key(user):
    user.write("notes", f"{KEY}\n")
    user.ask("go", [shell("echo more >> notes"), DONE])

    page = view(user, "--no-redact").read_text()

    assert "+more" in page and KEY not in page


def test_images_are_in_the_page_unless_it_is_redacted(user):
    user.write("a.png", PNG)
    user.ask("@a.png")

    assert base64.b64encode(PNG) in view(user, "--no-redact").read_bytes()
    assert base64.b64encode(PNG) not in view(user).read_bytes()


def test_markup_and_escapes_in_any_logged_text_stay_text(visit, user):
    links = "[a](javascript:alert(1)) [b](//example.test) ![c](https://example.test/c.png)"
    write = Patch(f"*** Begin Patch\n*** Add File: <img src=x>\n+{MARKUP}\n*** End Patch")
    echo = Shell(f"cat <<'END'\n{MARKUP}\nEND")
    script = [Reply(f"{links}\n\n{MARKUP}", MARKUP, [write, echo]), HttpError(400, MARKUP)]
    user.ask(MARKUP, script)
    page = visit(view(user))
    unfold_all(page)

    assert page.title().startswith("</script>")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2
    assert "<img src=x onerror=alert(1)>\\u202e" in "".join(texts(page, ".output"))
    for place in (".prompt", ".reasoning .body", ".prose", ".diff", ".note.bad"):
        assert "<img src=x onerror=alert(1)>\\x1b[31m\\u202e" in "".join(texts(page, place)), place
    press(page, "f")
    page.click("button.writer")
    assert "<img src=x onerror" in page.inner_text(".origin") and not page.locator("img").count()
    assert [link.get_attribute("href") for link in page.locator(".prose a").all()] == [
        "https://example.test/c.png"
    ]


@pytest.mark.parametrize(
    "text", ["> " * 500 + "deep", "*a **b " * 3000 + "deep" + " b** a*" * 3000]
)
def test_deeply_nested_markdown_loses_no_text(visit, user, text):
    user.ask("go", [Reply(text)])

    assert "deep" in visit(view(user)).text_content(".prose")


@pytest.mark.parametrize("flags", [[], ["--no-redact"]])
def test_events_that_the_page_was_never_taught_are_shown(visit, user, flags):
    user.ask(f"use {TOKEN}", [shell("echo drawn > a.txt"), DONE])
    impossible_today = ev.ToolFinished(call_id="later", outcome="ok")
    unknown = {"type": "moon_landed", "crew": "two of them"}
    append_lines(user.log, unknown, impossible_today, ev.BudgetSet(max_steps=3))
    page = visit(path := view(user, *flags), f"#e{len(user.events()) - 2}")

    for text in ("+drawn", "3 more steps", "Moon landed"):
        assert text in page.inner_text("#timeline")
    assert hashlib.sha256(user.log.read_bytes()).hexdigest() in page.inner_text("footer")
    page.get_by_role("button", name="Event", exact=True).click()
    assert ("two of them" in page.inner_text("#inspector")) == bool(flags)
    assert (TOKEN in path.read_text()) == bool(flags)


def test_a_request_that_redaction_changed_does_not_pass_for_the_one_sent(visit, user):
    user.ask(f"use {TOKEN}")
    page = visit(view(user), f"#e{user.events('model_requested')[0]['seq']}")
    page.get_by_role("button", name="Request").click()

    assert page.inner_text(".verdict").startswith("Redacted")


def test_a_session_that_was_killed_in_a_call_is_shown_as_it_stands(visit, user):
    user.ask("go", [shell("true"), DONE])
    lines = user.log.read_bytes().splitlines(keepends=True)
    user.log.write_bytes(b"".join(lines[: user.events("tool_started")[0]["seq"]]) + b'{"type":"to')
    page = visit(view(user))

    assert texts(page, ".call .chip") == ["no result"]
    assert "cut off" in page.inner_text("#summary .notice")


def test_the_policy_allows_the_page_its_own_script_and_style_and_nothing_else(shown):
    html = shown.read_text()
    policy = re.search('Content-Security-Policy" content="(.*?)"', html)[1]
    script = re.search('<script type="module">(.*?)</script>', html, re.DOTALL)[1]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()

    assert policy.startswith(f"default-src 'none'; script-src 'sha256-{digest}'; ")
    assert "unsafe" not in policy


def test_the_page_holds_no_key_and_nothing_of_ignored_or_env_files(user):
    user.write(".gitignore", "private.txt\n")
    user.write(".env", "DB_PASSWORD=correct-horse-battery\n")
    user.write("private.txt", "my diary entry\n")
    work = "cat .env; echo >> .env; echo >> private.txt; cp .env copy.txt; echo public > a.txt"
    user.ask(f"use {TOKEN} and {KEY}", [shell(work), DONE])

    html = view(user).read_text()

    for secret in (TOKEN, KEY, "correct-horse-battery", "my diary entry"):
        assert secret not in html
    assert "+public" in html and "contents withheld" in html
    assert "my diary entry" in view(user, "--no-redact").read_text()


def test_no_request_is_embedded_whole(user):
    prompt = "a sentence that every single request of this session repeats"
    user.ask(f"Title\n{prompt}", [shell("true")] * 5 + [DONE])

    assert view(user).read_text().count(prompt) == 1


def test_binary_and_huge_changes_are_named_and_not_drawn(user):
    user.ask("go", [shell("head -c 9 /dev/zero > blob; seq 100000 > big"), DONE])

    data = re.search('application/json">(.*?)</script>', view(user).read_text())[1]

    files = [file for item in json.loads(data)["items"] for file in item.get("files", ())]
    assert {file["path"]: (file["added"], file["diff"], file["note"][:9]) for file in files} == {
        "big": (100000, "", "too large"),
        "blob": (0, "", "binary"),
    }


def test_an_export_is_viewed_on_a_machine_that_never_had_the_session(user, tmp_path):
    user.ask("go", [shell("echo travelled > a.txt"), DONE])
    user.run("export", "last", "-o", tmp_path / "session.refold").expect()
    stranger = User(tmp_path / "stranger")

    assert "+travelled" in view(stranger, tmp_path / "session.refold").read_text()


def test_without_a_name_the_page_is_called_after_the_session(user):
    user.ask("go")

    printed = user.run("view").expect().out

    assert printed == f"{user.project}/refold-{user.log.stem}.html\n"
    assert user.run("view").expect().out == printed


def test_a_file_that_is_not_an_earlier_page_is_never_overwritten(user):
    user.ask("go")
    user.write("index.html", "<!doctype html> mine")

    assert "index.html" in user.run("view", "-o", "index.html").expect(2).err
    assert user.read("index.html") == "<!doctype html> mine"


@pytest.mark.parametrize("content", ["", "just notes\n", '{"type":"other","seq":1}\n'])
def test_a_file_that_is_not_a_session_is_refused_and_nothing_is_written(user, content):
    user.write("notes.jsonl", content)

    refused = user.run("view", "./notes.jsonl")

    assert refused.code and "notes.jsonl" in refused.err
    assert [path.name for path in user.project.iterdir()] == ["notes.jsonl"]


def test_a_file_with_a_key_stays_out_of_the_page_also_when_the_agent_copies_it(user):
    user.write("untouched.py", f"TOKEN = '{TOKEN}'\nNEXT_TO_IT = 1\n")
    user.ask("Go.", [shell("cp untouched.py copy.py"), DONE])

    html = view(user).read_text()

    assert "contents withheld" in html and TOKEN not in html and "NEXT_TO_IT" not in html
