"""What the page shows for each kind of event, and for an eval."""

import json
import shutil
import subprocess

import pytest

from refold.events import types as ev
from support.approvals import turn
from support.browser import in_thread, texts, unfold_all, view
from support.evals import fake_provider, named, write_tasks
from support.exports import TOKEN
from support.foreign_logs import append_lines
from support.sandboxed import require, require_broker
from support.scripted_provider import HttpError, Reply, ScriptedProvider, ToolCall
from support.user import DONE, shell

PHONE = {"viewport": {"width": 390, "height": 700}}


def test_a_redo_a_partial_undo_a_compaction_and_a_failed_subagent_are_shown(visit, worked):
    page = visit(worked.page, **PHONE)
    unfold_all(page)

    moves = [text.split()[0] for text in texts(page, "article.changes .label")]
    assert moves == ["Edited", "Undo", "Redo", "Undo"]
    assert texts(page, ".branch .prompt .typed") == ["Take a wrong turn"]
    assert page.inner_text("#timeline").count("not restored") == 1
    assert "not restored: kept.txt" in texts(page, "article.changes")[-1]
    assert page.inner_text("#timeline").count("The summary of the work so far.") == 1
    assert "the explorer's request was refused" in page.inner_text("article.task.bad .output")


def test_a_backup_is_counted_but_its_names_and_contents_are_never_in_the_page(worked):
    html = view(worked, "--no-redact", name="unredacted.html").read_text()

    assert "private backup: data (1 path)" in html
    assert "private-name" not in html and "private rows" not in html


def test_an_image_is_drawn_unless_the_page_is_redacted(visit, worked):
    page = visit(view(worked, "--no-redact", name="unredacted.html"), **PHONE)

    assert page.locator(".prompt img").evaluate("i => i.decode().then(() => i.naturalWidth)") == 60
    assert "shot.png: the image is left out" in visit(worked.page).inner_text(".prompt")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_allowed_and_refused_hosts_are_marked_and_counted(visit, user):
    with ScriptedProvider([]) as server:
        port = server.url.rpartition(":")[2]
        fetches = (
            f"curl -s --noproxy '' http://{host}:{port}/" for host in ("127.0.0.1", "localhost")
        )
        steps = [shell(fetch) for fetch in fetches]
        in_thread(lambda: turn(user, *steps, allow_hosts=(f"127.0.0.1:{port}",)))
    page = visit(view(user), **PHONE)

    assert texts(page, ".call .chip.warn") == ["network", "network blocked"]
    assert texts(page, ".card > .remark") == [
        f"connection to 127.0.0.1:{port} allowed",
        f"connection to localhost:{port} refused",
    ]
    assert "2 network calls (1 blocked)" in texts(page, ".figures li")


def test_a_change_of_address_or_model_says_what_it_was_before(visit, user):
    for flags in ((), ("-c",), ("-c", "--model", "deepseek/other-model")):
        user.ask("go", [DONE], *flags)
    first, second, _ = (event["model"] for event in user.events() if "model" in event)
    address, model = texts(visit(view(user)), "article.note:has-text('→') .content")

    assert address == f"Model settings changedaddress: {first['base_url']} → {second['base_url']}"
    assert model.startswith(f"Model switchedmodel: deepseek/{first['id']} → deepseek/other-model")


@pytest.mark.parametrize("flags", [[], ["--no-redact"]])
def test_the_footer_counts_what_a_purge_masked(visit, user, flags):
    user.ask("the word is quince-and-medlar, quince-and-medlar")
    user.run("purge", "last", input=b"quince-and-medlar\n").expect()
    [purged] = user.events("purged")

    assert purged["redactions"] >= 2
    assert f" {purged['redactions']} redactions" in visit(view(user, *flags)).inner_text("footer")


def test_a_repaired_call_shows_what_was_sent_and_what_ran(visit, user):
    user.ask("go", [Reply(calls=[ToolCall("shell", {"command": "echo mended"})]), DONE])
    page = visit(view(user))
    unfold_all(page)

    sent, ran = texts(page, "pre.input")
    assert (json.loads(sent), ran) == ({"command": "echo mended"}, "echo mended")
    assert "repaired" in texts(page, ".call .chip") and "called shell" in page.inner_text(".call")


def test_the_page_of_a_checked_session_opens_with_the_result(visit, user):
    user.ask("go")
    append_lines(user.log, ev.Checked(command="make test", exit_code=None, output="3 of 9\n"))

    banner = visit(view(user)).inner_text(".check.bad")

    assert banner.startswith("Failed\n\n`make test` ran out of time") and "3 of 9" in banner


def test_an_eval_report_puts_failures_and_their_reasons_first_on_a_phone(visit, user):
    check = "printf 'ghp_%s\\n' " + TOKEN[4:] + "; echo expected 42; grep -qx 42 answer"
    write_tasks(user, {"name": "plain"}, {"name": "<b>noisy</b>", "folder": "b"})
    user.write("b/check.sh", check)
    models = {
        "right": "echo 42 > answer",
        "wrong": "echo 43 > answer",
        "down": HttpError(400, "off"),
    }
    with fake_provider(user, **models):
        user.run("eval", "tasks.toml", *named(*models), "--html", "report.html").expect(1)
    page = visit(user.project / "report.html", **PHONE)

    assert page.inner_text(".tally") == "2 failed, 2 errors, 2 passed"
    assert texts(page, "h3 b") == ["failed"] * 2 + ["error"] * 2 + ["passed"] * 2
    noisy = page.locator("article.failed", has_text="<b>noisy</b>, lab/wrong")
    assert "`sh check.sh` exited with 1" in noisy.inner_text()
    assert "expected 42" in noisy.inner_text() and TOKEN not in user.read("report.html")
    assert "off" in page.inner_text("article.error")
    edges = "boxes => boxes.map((box) => box.getBoundingClientRect().right)"
    assert max(page.locator("td, h3, p, pre, a").evaluate_all(edges)) <= 390

    run = visit(user.project / noisy.locator("a").get_attribute("href"), **PHONE)
    assert run.inner_text(".check h2") == "Failed: <b>noisy</b>, lab/wrong"
    output = run.locator(".check pre")
    assert "expected 42" in output.inner_text() and output.bounding_box()["y"] < 400


def test_a_revert_is_shown_and_the_lines_that_it_restores_keep_their_author(visit, user):
    user.write("a.txt", "one\n\n\n\ntwo\n")
    for number, edit in enumerate(["s/one/ONE/", "s/ONE/uno/", "s/two/TWO/"]):
        user.ask(edit, [shell(f"sed -i {edit} a.txt"), DONE], *["-c"] * bool(number))
    user.run("revert", "--turn", "2").expect()
    page = visit(view(user), f"#e{user.events('rolled_back')[0]['seq']}")

    assert page.inner_text("article.current .label") == "Revert of turn 2"
    assert page.inner_text(".paths") == "a.txt"
    assert texts(page, "article.call:has-text('reverted') .command") == ["sed -i s/ONE/uno/ a.txt"]
    page.get_by_text("As they stood here").click()
    page.wait_for_selector("button.writer")
    assert texts(page, "button.writer") == ["turn 1", "turn 3"]

    user.run("undo").expect()
    page = visit(view(user))
    assert "Revert of turn 2" in page.inner_text(".branch")
    assert "reverted" not in texts(page, ".chip")


def test_the_programs_that_a_command_started_are_in_its_row_and_can_be_searched(visit, user):
    user.write("build.sh", "for i in 1 2 3; do /usr/bin/seq 4$i; done\n")
    user.ask("go", [shell("sh build.sh"), DONE])
    page = visit(view(user))

    assert "seq" not in page.inner_text("#timeline")
    page.fill("#search", "seq, 3 times")
    assert "ran /usr/bin/seq, 3 times" in page.inner_text(".programs")
    assert "seq 41" not in page.content()  # The script could have taken that from an ignored file.
    assert "3 times: /usr/bin/seq 41" in view(user, "--no-redact").read_text()


def test_a_merged_worktree_is_shown_with_the_prompt_behind_its_lines(visit, user):
    user.write("a.txt", "one\n")
    user.ask("Add a line", [shell("echo two >> a.txt"), DONE], "--worktree").expect()
    user.run("merge").expect()
    page = visit(view(user))

    assert "merged from" in page.inner_text("article.call:has-text('adopt') summary")
    page.get_by_text("1 file changed").click()
    page.click("button.writer")
    assert "Add a line" in page.inner_text(".origin")


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")
def test_the_footer_says_what_a_signature_covers_and_that_it_was_not_checked(user):
    key = user.root / "key"
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key], check=True)
    user.ask("the word is quince-and-medlar")
    assert "a signature" not in view(user).read_text()
    user.run("sign", "--key", key).expect()
    signed = len(user.events())
    user.ask("more", [DONE], "-c")

    assert f"for events 1 to {signed}. This page is not signed" in view(user).read_text()
    user.run("purge", "last", input=b"quince-and-medlar\n").expect()
    assert "a signature that does not fit it" in view(user).read_text()


def test_a_command_that_only_talks_about_the_network_is_not_marked_as_blocked(visit, user):
    require("bubblewrap")
    require_broker()
    in_thread(lambda: turn(user, shell("echo 'curl: (6) Could not resolve host: a.test'; exit 6")))

    assert texts(visit(view(user)), ".call .chip.warn") == []
