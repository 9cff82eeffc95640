import json
import shutil
import subprocess
import venv
from contextlib import closing
from pathlib import Path

import pytest

from refold.sandbox.checkpoints.tracker import Tracker
from support.sandboxed import PYTHON
from support.user import DONE, shell

pytestmark = pytest.mark.anyio
CODE = {"src/calc/__init__.py": "WHOSE = 'source'\n"}
EDIT = "echo \"WHOSE = 'tree'\" > src/calc/__init__.py"
ASK = "-c 'import calc; print(calc.WHOSE)'"
FINDER = """\
import sys
from importlib.util import spec_from_file_location
MAPPING = {{'calc': '{}/src/calc'}}
class Finder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name in MAPPING:
            return spec_from_file_location(name, MAPPING[name] + '/__init__.py')
sys.meta_path.append(Finder)
"""


def install(project, folder, style="path"):
    """A real environment, with the project in it in one of the ways that build tools use."""
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/*/site-packages")
    pointer = project / "src"
    if style == "finder":
        (site / "__editable___calc_finder.py").write_text(FINDER.format(project))
        pointer = "import __editable___calc_finder"
    elif style == "links":
        pointer = project / "build/__editable__.calc-1-py3-none-any"
        (pointer / "calc").mkdir(parents=True)
        (pointer / "calc/__init__.py").symlink_to(project / "src/calc/__init__.py")
    (site / "calc.pth").write_text(f"{pointer}\n")
    return site


async def test_pytest_runs_the_trees_code_and_cannot_change_the_source(source, on_each_backend):
    source.write(CODE | {"test_calc.py": "import calc\ndef test(): assert calc.WHOSE == 'tree'"})
    site = install(source.workspace, source.workspace / ".venv")
    packages = Path(pytest.__file__).parent.parent
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py.py"):
        (site / name).symlink_to(packages / name)
    (site / "library.py").write_text("linked = True")
    script = f"#!{source.workspace}/.venv/bin/python\nimport pytest; exit(pytest.console_main())"
    source.write({".venv/bin/pytest": script})
    source.environment["WHERE_PYTEST_IS"] = str(packages)
    before, inside = source.contents(), site.relative_to(source.workspace)

    async with source.tree() as tree:
        assert tree.linked == (".venv",)
        assert "1 failed" in await tree.run(".venv/bin/pytest -q", fails=True)
        assert "1 passed" in await tree.run(f"{EDIT}; . .venv/bin/activate; PYTHONPATH= pytest -q")
        await tree.run(f"echo > {inside}/library.py", fails=True)
        await tree.run("rm -r .venv/")

    assert source.contents() == before


@pytest.mark.parametrize("style", ["path", "finder", "links"])
@pytest.mark.parametrize("kind", ["inside", "active", "unknown"])
async def test_an_editable_install_leads_to_the_tree(source, style, kind):
    source.write(CODE | {".gitignore": "build/\n"})
    folder = source.workspace / "any name" if kind == "inside" else source.folder / "outside"
    install(source.workspace, folder, style)
    python = f"{folder}/bin/python"
    if kind != "unknown":
        source.environment["VIRTUAL_ENV"] = str(folder)
        source.environment["PATH"] = f"{folder}/bin:{source.environment['PATH']}"
        python = "python -I"

    async with source.tree() as tree:
        assert await tree.run(f"{EDIT}; {python} {ASK}") == "tree"


async def test_pythonpath_is_moved_and_the_users_sitecustomize_still_runs(source):
    source.write(CODE | {"src/sitecustomize.py": "print('customized')"})
    source.environment["PYTHONPATH"] = str(source.workspace / "src")

    async with source.tree() as tree:
        assert await tree.run(f"{EDIT}; {PYTHON} {ASK}") == "customized\ntree"


async def test_ignored_tools_on_the_path_still_run(source):
    source.write({".gitignore": "tools/\n", "tools/tool": "#!/bin/sh\necho ran"})
    source.environment["PATH"] += f":{source.workspace}/tools"

    async with source.tree() as tree:
        assert await tree.run("tool") == "ran"


@pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed")
async def test_npm_test_runs_the_trees_workspace_packages(source, on_each_backend):
    root = {"workspaces": ["packages/*"], "scripts": {"test": "whose"}}
    source.write(
        {
            "package.json": json.dumps(root),
            "packages/lib/package.json": '{"name": "@own/lib"}',
            "packages/lib/index.js": "module.exports = 'source'",
            "packages/cli/package.json": '{"name": "cli", "bin": {"whose": "main.js"}}',
            "packages/cli/main.js": "#!/usr/bin/env node\n"
            "console.log(require('@own/lib'), require('top'), require('near'))",
            "packages/cli/node_modules/near/index.js": "module.exports = 'near'",
            "node_modules/top/index.js": "module.exports = 'top'",
            "node_modules/.cache/old": "",
        }
    )
    source.user(
        "cd node_modules; mkdir @own .bin; ln -s ../../packages/lib @own/lib;"
        "ln -s ../packages/cli cli; ln -s ../cli/main.js .bin/whose"
    )
    before = source.contents()

    async with source.tree() as tree:
        assert tree.linked == ("node_modules", "packages/cli/node_modules")
        await tree.run("sed -i.old s/source/tree/ packages/lib/index.js; mkdir node_modules/.cache")
        assert await tree.run("npm test --silent --no-update-notifier") == "tree top near"
        await tree.run("echo > node_modules/top/index.js", fails=True)

    assert source.contents() == before


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
@pytest.mark.parametrize("rules", [".gitignore", ".git/info/exclude", ".venv/.gitignore"])
async def test_what_is_linked_is_no_change_to_checkpoints_or_git(source, rules):
    source.write(CODE)
    site = install(source.workspace, source.workspace / ".venv").relative_to(source.workspace)
    source.user("git init -q")
    source.write({rules: "*\n" if rules.startswith(".venv") else ".venv/\n"})
    source.user("git add .; git commit -qm one")

    async with source.tree() as tree:
        assert source.covered(tree.folder) == source.covered(source.workspace)
        with closing(Tracker(tree.folder, source.store.blobs, source.home)) as tracker:
            tracker.start(lambda paths: None)
            await tree.run(f"{EDIT}; touch {site}/added.py")
            assert [change.path for change in tracker.scan().changes] == list(CODE)
        said = await tree.run(f".venv/bin/python -IB {ASK}; git status -s")
        assert said == "tree\n M src/calc/__init__.py"


def test_bisect_and_replay_import_the_recorded_code_through_a_linked_environment(user):
    user.write(*CODE, *CODE.values())
    install(user.project, user.project / ".venv")
    check = ".venv/bin/python -IB -c 'import calc; assert calc.WHOSE == \"source\"'"
    user.work("go", [shell(check, EDIT), DONE])
    assert subprocess.run(check, shell=True, cwd=user.project, capture_output=True).returncode

    found = user.run("bisect", "--link", ".venv", "--", check).expect()
    user.run("replay", "--exec", "--link", ".venv").expect()

    assert "+WHOSE = 'tree'" in found.out
