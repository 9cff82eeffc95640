"""The page's files at any step, checked against the disk, `diff` and `blame`."""

import json
import random
from importlib.resources import files

import anyio

from support.browser import in_thread, press, texts, view
from support.exports import TOKEN
from support.recorded import PAUSE, agent_runs
from support.scripted_provider import ScriptedProvider
from support.user import DONE, KEY, User, shell

READ_CARDS = """() => [...document.querySelectorAll("#cards .card")].map((card) => {
    card.querySelector("details")?.unfold();
    const lines = [...card.querySelectorAll(".diff > div:not(.hunk) code")];
    const note = card.querySelector(".aside")?.textContent;
    return [card.querySelector(".path").textContent, note ?? lines.map((line) => line.textContent)];
})"""
ABSENT = "not there at this point"


def cards(page, options=None):
    """Return each file's lines, or the note that stands in for them."""
    if options is not None:
        page.evaluate(
            """(hash) => new Promise((done) => {
                addEventListener("hashchange", () => setTimeout(done));
                location.hash = hash;
            })""",
            f"all&view=files&{options}",
        )
    return dict(page.evaluate(READ_CARDS))


def changed_lines(found):
    return {path: [line for line in lines if line[0] != " "] for path, lines in found.items()}


def origin_of(page, text):
    page.locator("#cards code", has_text=text).last.click()
    return page.locator(".origin").last.inner_text()


def test_the_files_at_every_step_are_those_that_were_on_disk(visit, user):
    user.write("a.txt", "".join(f"line {number % 7}\n" for number in range(40)))
    user.write("crlf.txt", "one\r\ntwo\r\n")
    user.write("mine.txt", "first\n")
    on_disk = {}

    def note_the_disk():
        found = (path for path in user.project.rglob("*") if path.is_file())
        on_disk[user.events()[-1]["seq"]] = {
            str(path.relative_to(user.project)): path.read_text().splitlines() for path in found
        }

    steps = [
        "sed -i '3d; 9s/$/ more/; 20i new' a.txt; printf 'three\\r\\nfour' >> crlf.txt",
        "mkdir d; mv a.txt d/b.txt; sed -i 30,33d d/b.txt; echo x > __proto__",
        "undo",
        "tac a.txt > t; mv t a.txt; : > empty; rm crlf.txt",
        "undo",
        "redo",
        "rm empty; mkdir empty; echo é😀 > empty/inside; sort -o a.txt a.txt",
    ]
    for number, step in enumerate(steps):
        if step in ("undo", "redo"):
            user.run(step).expect()
        else:
            user.write("mine.txt", user.read("mine.txt") + f"edit {number}\n")
            user.ask(step, [shell(step), DONE], *["-c"] * bool(number)).expect()
        note_the_disk()
    page = visit(view(user))

    for seq, expected in on_disk.items():
        shown = cards(page, f"show=whole&to={seq}")
        there = {path: [] if each == "empty" else each for path, each in shown.items()}
        assert {path: lines for path, lines in there.items() if lines != ABSENT} == expected


def test_the_net_change_of_the_session_is_that_of_refold_diff(visit, worked):
    page = visit(worked.page)
    page.get_by_text("5 files changed").click()
    page.wait_for_selector("#cards .card")
    printed = json.loads(worked.run("diff", "--json").expect().out)

    assert changed_lines(cards(page)) == {
        file["path"]: [
            line
            for line in file["patch"].partition("\n@@")[2].split("\n")
            if line[:1] in ("+", "-")
        ]
        for file in printed["files"]
    }
    assert "+my own line" not in cards(page)["main.py"]
    page.uncheck("#net")
    assert "+my own line" in cards(page)["main.py"] and "+stays" in cards(page)["kept.txt"]


def test_a_range_is_chosen_by_its_turns_or_with_the_slider(visit, worked):
    page = visit(worked.page)
    press(page, "f")
    page.select_option("#from", "Turn 2 begins: Now line twenty-five")
    page.select_option("#to", "Turn 3 begins: Get some help")
    expected = {
        "app.py": ["-line 15", "+my own line", "-line 25", "+twenty-five"],
        "kept.txt": ["+kept"],
    }

    assert changed_lines(cards(page)) == expected
    assert texts(page, "button.writer") == ["you", "turn 2", "turn 2"]
    page.reload()
    assert changed_lines(cards(page)) == expected
    page.focus("#slider")
    press(page, "ArrowLeft", "ArrowLeft")
    assert "undo to" in page.input_value("#to")
    assert changed_lines(cards(page)) == {"app.py": ["-line 15", "+my own line"]}


def test_a_line_leads_to_its_prompt_across_a_move_an_undo_and_a_redo(visit, worked):
    page = visit(worked.page, "#all&view=files&show=whole&file=main.py")
    blamed = json.loads(worked.run("blame", "main.py", "--json").expect().out)

    assert len(blamed) == 3
    assert texts(page, "button.writer") == ["turn 1", "you", "turn 2", "turn 4"]
    assert "You wrote this line" in origin_of(page, "my own line")
    assert "was there before" in origin_of(page, "line 30")
    for line in blamed:
        page.locator("#cards .kept").nth(line["line"] - 1).click()
        assert line["prompt"] in page.inner_text(".origin")
    page.get_by_text("Go to the prompt").click()
    assert "Rename the module" in page.inner_text("article.prompt.current")
    cards(page, "file=docs.md")
    assert "Task 1, implementer" in origin_of(page, "docs")


def test_a_file_that_you_and_a_command_wrote_at_once_is_marked(visit, user):
    user.write("both.txt", "start\n")

    def append():
        with (user.project / "both.txt").open("a") as file:
            file.write("mine\n")

    command = f"exec 3>> both.txt; echo its >&3; {PAUSE}; echo again >&3; echo x >> both.txt"
    in_thread(lambda: agent_runs(user, command, meanwhile=append))
    shared = user.events("checkpoint")[-1]
    page = visit(view(user), "#all&view=files&show=whole")

    assert shared["cause"] == "shared"
    assert "turn 1 and you" in origin_of(page, "mine")
    assert "at the same time" in user.run("audit").expect().out


def test_what_cannot_be_shown_is_named_and_private_files_stay_out(visit, user):
    user.write(".env", "DB_PASSWORD=correct-horse-battery\n")
    user.write("run.sh", "true\n")
    work = "head -c 9 /dev/zero > blob; seq 100000 > big; ln -s big link; chmod 755 run.sh"
    user.ask("go", [shell(f"{work}; cp .env copy.txt"), DONE])
    page = visit(path := view(user))

    assert cards(page, "") == {
        "big": "too large to show",
        "blob": "binary",
        "copy.txt": "contents withheld",
        "link": "a link to big",
        "run.sh": "mode 644 → 755",
    }
    assert "correct-horse" not in path.read_text()


def test_many_changes_to_one_file_add_only_their_own_lines_to_the_page(user, tmp_path):
    user.write("long.txt", "".join(f"row {number} of it\n" for number in range(200)))
    user.ask("go", [*(shell(f"sed -i '{n}s/$/!/' long.txt") for n in range(1, 6)), DONE])
    user.run("export", "last", "-o", tmp_path / "session.refold").expect()

    html = view(User(tmp_path / "stranger"), tmp_path / "session.refold").read_text()

    assert html.count("row 150 of it") == 1


def test_the_pages_own_diff_is_correct_and_shortest(browser):
    def longest_shared(old, new):
        row = [0] * (len(new) + 1)
        for item in old:
            above = row[:]
            for at, other in enumerate(new, 1):
                row[at] = above[at - 1] + 1 if item == other else max(above[at], row[at - 1])
        return row[-1]

    chance = random.Random(1)
    pairs = [
        [chance.choices("abcde"[: chance.randint(1, 5)], k=chance.randint(0, 14)) for _ in "12"]
        for _ in range(1000)
    ]
    pairs.append([list("ab" * 3000), list("a" * 3000 + "b" * 3000)])  # Past the limit of edits.
    script = (files("refold.cli.html") / "assets" / "diff.js").read_text()
    run = f"""(pairs) => {{
        {script}
        const lines = (texts) => texts.map((text) => ({{ text }}));
        return JSON.stringify(JSON.parse(pairs).map((pair) => compare(...pair.map(lines))));
    }}"""
    with browser.new_page() as page:
        results = json.loads(page.evaluate(run, json.dumps(pairs)))

    for (old, new), result in zip(pairs, results, strict=True):
        assert [line["text"] for line in result if line["kind"] != "added"] == old
        assert [line["text"] for line in result if line["kind"] != "removed"] == new
        if len(old) < 100:
            assert sum(line["kind"] == "kept" for line in result) == longest_shared(old, new)


def test_a_secret_far_from_the_changed_lines_is_not_in_the_page(user):
    padding = "filler\n" * 20
    user.write(".env", "DB_PASSWORD=correct-horse-battery\n")
    user.write("token.py", f"TOKEN = '{TOKEN}'\n{padding}")
    user.write("password.py", f"connect('correct-horse-battery')\n{padding}")
    user.write("key.py", f"# {KEY}\n{padding}")
    user.ask("go", [shell("for f in *.py; do echo more >> $f; done"), DONE])

    html = view(user).read_text()

    assert not [secret for secret in (TOKEN, KEY, "correct-horse") if secret in html]
    assert KEY not in view(user, "--no-redact").read_text()


def test_a_merged_line_is_not_credited_to_a_turn_of_this_session(visit, user):
    user.ask("Elsewhere.", [shell("echo merged > a.txt"), DONE], "--worktree").expect()

    async def merge_after_a_turn():
        async with user.session(provider) as session:
            await session.run("Unrelated.")
            await session.merge()

    with ScriptedProvider([DONE]) as provider:
        in_thread(anyio.run, merge_after_a_turn)
    origin = origin_of(visit(view(user), "#all&view=files"), "merged")

    assert "a merged session" in origin and "Elsewhere." in origin and "turn" not in origin
