"""A scripted session with each kind of trouble that the page has to show."""

import socket
from contextlib import chdir

import anyio
from PIL import Image

from refold.runtime import AccessChoice, ModelChoice, Session
from support.approvals import NO, YES, Answering, command
from support.sandboxed import python
from support.scripted_provider import HttpError, Reply, ScriptedProvider
from support.team import TeamScript, delegate, says
from support.user import DONE, shell

# Prints what curl does when the sandbox has no network. Where commands are not traced, that counts.
OFFLINE = "echo 'curl: (6) Could not resolve host: mirror.test'"


def record(user):
    user.write(".gitignore", "data/\n")
    user.write("data/private-name.csv", "private rows\n")
    user.write("app.py", "".join(f"line {number}\n" for number in range(1, 31)))
    Image.new("RGB", (60, 40), "teal").save(user.project / "shot.png")
    with socket.socket(socket.AF_UNIX) as server, chdir(user.root):
        server.bind("server")  # The sandbox refuses a socket that is not its own.
    connect = "import socket; socket.socket(socket.AF_UNIX).connect('../server')"
    lead = [
        shell(f"{OFFLINE}; {python(connect)} 2>&-; exit 6"),
        command("echo online", network=True, reason="To fetch it."),
        command("echo outside", outside_sandbox=True, reason="To look around."),
        shell("seq -f 'row %g' 900; echo the needle; seq -f 'row %g' 901 1000"),
        shell("sed -i 's/^line 5$/five/' app.py; echo note > notes.txt; find data -type f -delete"),
        DONE,
        shell("sed -i 's/^line 25$/twenty-five/' app.py; echo kept > kept.txt"),
        DONE,
        delegate(("implementer", "Write the docs"), ("explorer", "Look for bugs")),
        DONE,
        shell("mv app.py main.py; echo last >> main.py"),
        DONE,
        shell("echo wrong >> main.py; echo stays >> kept.txt"),
        DONE,
        Reply("The summary of the work so far."),
    ]
    subagents = {
        "Write the docs": [shell("grep -r walrus ."), shell("echo docs > docs.md"), says("Wrote.")],
        "Look for bugs": [HttpError(400, "the explorer's request was refused")],
    }
    script = TeamScript(lead, subagents)

    def answer(request):
        return script(request) if request.tools else lead[-1]

    async def work(provider):
        async with Session(
            user.project,
            choice=ModelChoice(base_url=provider.url),
            access=AccessChoice(permission="auto"),
            approver=Answering([YES, NO]),
            environment=user.env,
        ) as session:
            await session.run("Fix line five, as in @shot.png")
            user.write("app.py", user.read("app.py").replace("line 15\n", "my own line\n"))
            await session.run("Now line twenty-five")
            await session.rollback("undo")
            await session.rollback("redo")
            await session.run("Get some help")
            await session.run("Rename the module")
            await session.run("Take a wrong turn")
            await session.rollback("undo", keep=["kept.txt"])
            await session.compact()

    with ScriptedProvider(answer) as provider:
        anyio.run(work, provider)
