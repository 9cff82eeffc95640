import ast
import inspect
import re
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path

import anyio
import pytest

from refold.events import types as ev
from refold.runtime import AccessChoice, Decision, RefoldError
from refold.runtime.testing import Call, Reply, shell
from support.strict_hosts import PNG

MANUAL = Path(__file__).resolve().parents[2] / "docs" / "api.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
HELLO = shell("echo hello > hello.txt")
# For each example but the last: the model's replies, what is printed, and a result that it gets.
SCRIPTS = [
    ([HELLO, "Written."], "Written.\n", "Exit code: 0"),
    ([HELLO, "Nothing.", "Empty."], "Empty.\n", "Exit code: 1"),
    ([shell("true"), "They pass."], "$ true\nThey pass.\ndone after 2 steps\n", "Exit code: 0"),
    ([HELLO, "Written.", "Bye."], "Bye.\n", "Exit code: 0"),
    ([shell("rm -r *"), shell("ls"), "I could not."], "", "Only ls is allowed"),
    ([Call("stock", {"item": "bolt", "unit": "box"}), "A dozen."], "A dozen.\n", "12"),
    ([HELLO, "Written.", shell("cat hello.txt"), "Bye."], "['hello.txt'] ()\n", "hello"),
    ([HELLO, "Written."], "['hello.txt'] ()\n", "Exit code: 0"),
    ([HELLO, "Written."], "Write hello.txt 1 prompt\n", "Exit code: 0"),
]


@pytest.fixture
def project(user, monkeypatch):
    monkeypatch.chdir(user.project)
    return user.project


@pytest.mark.parametrize(
    ("code", "script"), [*zip(EXAMPLES[:-1], SCRIPTS, strict=True)], ids=range(len(SCRIPTS))
)
def test_the_manuals_examples_do_what_they_say(
    code, script, scripted_model, project, capsys, monkeypatch
):
    steps, printed, result = script
    monkeypatch.setenv("REFOLD_HOME", str(scripted_model._home))
    scripted_model.add(*steps)
    code = code.replace("Session(", "model.session(")
    compiled = compile(code, MANUAL.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)

    if inspect.iscoroutine(started := eval(compiled, {"model": scripted_model})):
        anyio.run(lambda: started)

    assert capsys.readouterr().out == printed
    assert result in "".join(scripted_model.results) and not scripted_model.remaining


def test_the_manuals_own_test_passes(scripted_model, project):
    exec(EXAMPLES[-1], names := {})

    names["test_the_model_is_told_what_went_wrong"](scripted_model, project)

    assert not scripted_model.remaining


@dataclass
class Stay:
    guest: str
    arrives: date


async def book(hotel: str, stays: list[Stay], extras: list[str] = ["breakfast"]):  # noqa: B006
    """Book rooms.

    One for each stay.

    :param stays: Who comes when.
    """
    return {"hotel": hotel, "day": stays[0].arrives.day, "extras": extras, "at": Path("desk")}


def test_a_functions_schema_comes_from_its_annotations_and_docstring(scripted_model, project):
    stays = [{"guest": "Ada", "arrives": "2031-05-17"}]
    wrong = {"stays": [{"guest": 1}]}, {"stays": stays, "hotel": "another"}
    scripted_model.add(*(Call("book", each) for each in ({"stays": stays}, *wrong)), "Done.")

    scripted_model.run("go", project, tools=[partial(book, hotel="Ritz")])

    spec = scripted_model.requests[0]["tools"][-1]["function"]
    schema = spec["parameters"]
    assert (spec["name"], spec["description"]) == ("book", "Book rooms.\n\nOne for each stay.")
    assert schema["required"] == ["stays"] and list(schema["properties"]) == ["stays", "extras"]
    assert schema["properties"]["stays"]["description"] == "Who comes when."
    assert schema["$defs"]["Stay"]["required"] == ["guest", "arrives"]
    booked, mistyped, unknown = scripted_model.results
    assert booked == '{"hotel":"Ritz","day":17,"extras":["breakfast"],"at":"desk"}'
    assert "$.stays[0].guest" in mistyped and "unknown field `hotel`" in unknown


def untyped(x): ...
def starred(*names: str): ...
def opaque(where: Path): ...
def recall(query: str): ...


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (untyped, "`x` has no type annotation"),
        (starred, "cannot be passed by name"),
        (opaque, "Path has no JSON form"),
        (recall, "already a tool recall"),
        (lambda: 1, "not a valid tool name"),
        ("stock", "must be a function"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_before_anything_is_logged(user, function, complaint):
    from refold.runtime import Session

    with pytest.raises(RefoldError, match=complaint):
        Session(user.project, tools=[function], environment=user.env)

    assert not user.logs()


@pytest.mark.anyio
async def test_what_a_function_writes_is_undone_even_if_it_then_fails(scripted_model, project):
    scripted_model.add(Call("scribble", {}), "Done.")

    async with scripted_model.session(project) as session:

        @session.add_tool
        def scribble():
            (project / "a.txt").write_text("half")
            raise SystemExit("disk full")

        await session.run("go")
        assert (project / "a.txt").exists()
        await session.rollback("undo")

    assert scripted_model.results == ["SystemExit: disk full"]
    assert not (project / "a.txt").exists()


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("mode", "offered", "asked"),
    [
        ("auto", ["look", "mail", "note"], ["mail"]),
        ("ask", ["look", "mail", "note"], ["note", "mail"]),
        ("full", ["look", "mail", "note"], []),
        ("plan", ["look"], []),
    ],
)
async def test_the_mode_decides_what_is_offered_and_asked(
    scripted_model, project, mode, offered, asked
):
    questions = []

    async def refuse(question):
        questions.append(question)
        return Decision(allowed=False)

    scripted_model.add(Reply(calls=[Call(name, {}) for name in ("note", "look", "mail")]), "Done.")
    access = AccessChoice(permission=mode)
    async with scripted_model.session(project, access=access, approver=refuse) as session:
        session.add_tool(lambda: "noted", name="note")
        session.add_tool(lambda: "mailed", name="mail", ask=True)
        session.add_tool(lambda: PNG, name="look", read_only=True)
        await session.run("go")

    names = [tool["function"]["name"] for tool in scripted_model.requests[0]["tools"]]
    assert [name for name in names if name in ("look", "mail", "note")] == offered
    assert [q.subject.split()[0] for q in questions if q.kind == "tool"] == asked
    assert scripted_model.results[1] == "[Image: look #1]"


@pytest.mark.anyio
async def test_a_turn_yields_the_logs_events_and_leaving_it_interrupts(scripted_model, project):
    scripted_model.add(Call("wait", {}), "Second.")

    async def wait():
        await anyio.sleep_forever()

    async with scripted_model.session(project, tools=[wait]) as session:
        async with session.turn("first") as first:
            async for event in first:
                if isinstance(event, ev.ToolStarted):
                    break
        logged = len(session.path.read_bytes().splitlines())
        async with session.turn("second") as second:
            seqs = [event.seq async for event in second]
        with pytest.raises(RefoldError, match="empty"):
            async with session.turn(" ") as third:
                assert not [event async for event in third]

    assert (first.answer.reason, second.answer.text) == ("interrupted", "Second.")
    assert seqs == list(range(logged + 1, len(session.path.read_bytes().splitlines()) + 1))


def test_a_scripted_model_starts_none_of_the_developers_servers(scripted_model, user):
    started = user.root / "started"
    (user.home.parent / ".claude.json").write_text(
        f'{{"mcpServers": {{"mine": {{"command": "touch", "args": ["{started}"]}}}}}}'
    )
    scripted_model.add("Done.")

    assert scripted_model.run("go", user.project, environment=user.env).text == "Done."
    assert not started.exists()
