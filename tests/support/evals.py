"""A scripted provider with several models, each with its own behaviour."""

import json
import re
from contextlib import contextmanager

from support.scripted_provider import Reply, ScriptedProvider, Shell, ToolCall, Usage
from support.user import KEY

# A right fix for each of the example tasks, by a word of its prompt.
FIXES = {
    "February": "sed -i 's/year % 100 != 0/(year % 100 != 0 or year % 400 == 0)/' months.py",
    "slugify": r"""cat > slugs.py <<'END'
import re, unicodedata
def slugify(title):
    bare = (c for c in unicodedata.normalize("NFKD", title) if not unicodedata.combining(c))
    if not (words := re.findall("[a-z0-9]+", "".join(bare).lower())):
        raise ValueError(title)
    return "-".join(words)
END""",
    "spreadsheet": r"""cat > expenses.py <<'END'
import csv, decimal, io
def totals(text):
    sums = {}
    for row in csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))):
        sums[row["category"]] = sums.get(row["category"], 0) + decimal.Decimal(row["amount"])
    return sums
END""",
    "Rename": r"sed -i 's/\bcalc\b/price_with_tax/' prices.py cart.py receipt.py",
    "recently": """cat >> cache.py <<'END'
    def get(self, key, default=None):
        if key in self.entries:
            self.put(key, self.entries[key])
        return self.entries.get(key, default)
    def put(self, key, value):
        self.entries.pop(key, None)
        self.entries[key] = value
        if len(self.entries) > self.size:
            del self.entries[next(iter(self.entries))]
END""",
}


def fix_example(prompt):
    return next(fix for word, fix in FIXES.items() if word in prompt)


def lead(prompt):
    """Has a subagent do what needs approval."""
    if "Help." in prompt:
        command = {"cmd": "echo by a subagent", "outside_sandbox": True, "reason": "I must."}
        return Reply(calls=[ToolCall("exec_command", command)])
    return Reply(
        calls=[ToolCall("delegate", {"tasks": [{"role": "implementer", "task": "Help."}]})]
    )


def prompt_of(request):
    said = next(m["content"] for m in request.json()["messages"][::-1] if m["role"] == "user")
    # Notes before a prompt are merged into its message.
    return said.rpartition("</refold_note>\n\n")[2] if isinstance(said, str) else said


@contextmanager
def fake_provider(user, settings="", **models):
    """The provider `lab`, where a request costs a cent. `free` has the same models at no price.

    A model is a command, a step, or a function from the prompt to either.
    """

    def answer(request):
        body = request.json()
        if body["messages"][-1]["role"] == "tool":
            return Reply(text="Done.", usage=Usage(1000, 0, cached=500))
        step = models[body["model"]]
        step = step(prompt_of(request)) if callable(step) else step
        return Reply(calls=[Shell(step)], usage=Usage(1000, 0)) if isinstance(step, str) else step

    with ScriptedProvider(answer) as provider:
        table = f'base_url = "{provider.url}"\ntransport = "chat"\nkey_variable = "LAB_KEY"\n'
        user.configure(
            f"{settings}\n[providers.lab]\n{table}prices = {{ input = 10, output = 10 }}\n"
            f"[providers.free]\n{table}"
        )
        user.env["LAB_KEY"] = KEY
        (user.root / "tmp").mkdir(exist_ok=True)
        user.env["TMPDIR"] = str(user.root / "tmp")
        yield provider


def named(*models):
    return [word for model in models for word in ("--model", re.sub("^(?!.*/)", "lab/", model))]


def write_tasks(user, *tasks):
    """Each task has a folder of its own, where `answer` must come to hold 42."""
    usual = {"prompt": "Fix it.", "check": "sh check.sh"}
    tables = []
    for task in tasks:
        task = {"folder": task["name"], **usual, **task}
        user.write(f"{task['folder']}/answer", "41\n")
        user.write(f"{task['folder']}/check.sh", "cat answer; grep -qx 42 answer\n")
        tables += ["[[task]]", *(f"{key} = {json.dumps(value)}" for key, value in task.items())]
    user.write("tasks.toml", "\n".join(tables))


def leftovers(user):
    return [*(user.root / "tmp").glob("refold-*"), *user.home.glob("trees/*")]
