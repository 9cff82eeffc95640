import subprocess
import sys

import pytest

from support.user import DONE, shell

pytest_plugins = ["pytester"]


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.delenv("REFOLD_HOME", raising=False)  # pytester has moved HOME.
    return lambda *options: pytester.runpytest_subprocess(
        "-p", "refold.cli.pytest_plugin", *options
    )


def test_loading_the_plugin_imports_nothing_else():
    code = (
        "import pytest, sys; before = set(sys.modules); import refold.cli.pytest_plugin; "
        "print(*sorted(set(sys.modules) - before - sys.stdlib_module_names))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert loaded == ["refold", "refold.cli", "refold.cli.pytest_plugin"]


def test_each_export_is_a_test_and_exec_is_an_option(user, pytester, run, monkeypatch):
    folder = pytester.mkdir("sessions")
    user.env["MOOD"] = "then"
    for name, command in {"file": "echo $MOOD > mood.txt", "output": "echo $MOOD"}.items():
        user.work("go", [shell(command), DONE])
        user.run("export", "last", "-o", folder / f"{name}.refold").expect()
    (folder / "data.jsonl").write_text("{}\n")
    monkeypatch.setenv("MOOD", "now")

    run("--strict-markers", "-m", "refold_replay").assert_outcomes(passed=2)
    executed = run("--refold-exec", "-W", "error")

    executed.assert_outcomes(passed=1, failed=1)
    executed.stdout.fnmatch_lines(["*output.refold::replay passed with differences*", "+now"])
    executed.stdout.fnmatch_lines(["*replay of file.refold*", "Different files*", "-then", "+now"])
    run("--refold-exec", "--refold-strict").assert_outcomes(failed=2)


def test_a_file_that_is_no_export_fails_without_a_traceback(pytester, run):
    pytester.makefile(".refold", broken="not an export")

    result = run()

    result.assert_outcomes(failed=1)
    result.stdout.no_fnmatch_line("*.py:*")


def test_the_scripted_model_drives_a_real_session(pytester, run):
    pytester.makepyfile(
        """
        import msgspec
        import pytest
        from refold.runtime.testing import Call, HttpError, Reply, shell
        from refold.runtime.tools import TOOLS
        from refold.runtime.tools.tool import Tool

        def test_commands(scripted_model, tmp_path):
            both = Reply("Two calls.", [shell("echo hi > a"), shell("cat a")])
            scripted_model.add(HttpError(429), both, "Done.")
            answer = scripted_model.run("my prompt", tmp_path)
            assert (answer.reason, answer.text) == ("done", "Done.")
            assert scripted_model.requests[0]["messages"][-1]["content"] == "my prompt"
            assert scripted_model.results == ["Exit code: 0", "Exit code: 0\\nhi\\n"]

        def test_a_script_that_runs_out(scripted_model, tmp_path):
            assert "no reply for request 1" in scripted_model.run("go", tmp_path).message

        class Arguments(msgspec.Struct):
            text: str

        async def shout(bench, call, arguments):
            call.output = arguments.text.upper()

        @pytest.mark.anyio
        @pytest.mark.parametrize("anyio_backend", ["asyncio"])
        async def test_own_tool(scripted_model, tmp_path, monkeypatch, anyio_backend):
            monkeypatch.setitem(TOOLS, "shout", Tool("shout", "Shout.", Arguments, shout))
            scripted_model.add(Call("shout", {"text": "hi"}), "Done.")
            async with scripted_model.session(tmp_path) as session:
                await session.run("go")
            assert scripted_model.results == ["HI"]
        """
    )

    run().assert_outcomes(passed=3)
    assert not (pytester.path / ".refold").exists()
