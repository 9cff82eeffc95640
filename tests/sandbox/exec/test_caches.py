"""What commands download or build stays, and the user's own caches never change."""

import copy
import json
import os
import shutil
import subprocess

import pytest

from refold.sandbox.exec.caches.store import caches_of, remove_unused_caches
from support.registry import integrity, local_registry, tarball
from support.sandboxed import PYTHON, needs, write

pytestmark = pytest.mark.anyio

PYPROJECT = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\n'
POM = """<project><modelVersion>4.0.0</modelVersion><artifactId>app</artifactId>
<packaging>pom</packaging>
<parent><groupId>test</groupId><artifactId>dep</artifactId><version>1</version></parent>
<repositories><repository><id>central</id><url>URL/maven</url></repository></repositories></project>
"""
PIP_INSTALL = (
    f"{PYTHON} -m pip install --disable-pip-version-check --trusted-host 127.0.0.1 -t out "
    "URL/dep-1-py3-none-any.whl"
)
UVX = "uvx --default-index URL/simple --from dep python -c 'import dep'"
HOOKS = "repos: [{repo: '../hooks', rev: v1, hooks: [{id: hello}]}]"
NODE = {"package.json": "{}", ".npmrc": "registry=URL/npm/\naudit=false\nupdate-notifier=false"}
# For each program: the project's files, a command that downloads, and one that needs the download.
TOOLS = {
    "pip": (
        {},
        PIP_INSTALL,
        f"rm -r out; {PIP_INSTALL}",
    ),
    "uv": (
        {"pyproject.toml": PYPROJECT},
        "uv add --default-index URL/simple dep",
        "rm -r .venv; uv run --frozen python -c 'import dep'",
    ),
    "uvx": ({}, UVX, UVX),
    "poetry": (
        {"pyproject.toml": PYPROJECT + '[[tool.poetry.source]]\nname = "a"\nurl = "URL/simple"'},
        "poetry add dep",
        "poetry run python -c 'import dep'",
    ),
    "npx": (NODE, "npx -y dep", "npx --offline dep"),
    "pnpm": (
        NODE,
        "pnpm add dep",
        "rm -r node_modules; pnpm install --offline && test -f node_modules/dep/dep.js",
    ),
    "go": (
        {"go.mod": "module app\ngo 1.18", "a.go": 'package a\nimport _ "example.test/dep"'},
        "GOPROXY=URL/go GONOSUMDB=example.test go get example.test/dep@v1.0.0 && go build",
        "! go build -x 2>&1 | grep /compile && go build",
    ),
    "mvn": ({"pom.xml": POM}, "mvn -q validate", "mvn -q -o validate"),
    "pre-commit": (
        {".pre-commit-config.yaml": HOOKS},
        "git add -A && pre-commit install-hooks",
        "pre-commit run",
    ),
}
USERS_CACHES = ".cache/uv .cache/pypoetry .npm .local/share/pnpm/store go/pkg/mod .m2/repository"


def users_files(project):
    paths = (path for path in project.user_home.rglob("*") if project.home not in path.parents)
    return {path: path.is_file() and path.read_bytes() for path in paths}


def require_overlays(project):
    mount = "mkdir u w && mount -t overlay -o lowerdir=user,upperdir=u,workdir=w,userxattr o user"
    probe = subprocess.run(f"unshare -rm sh -c '{mount}'", shell=True, cwd=project.folder)
    if project.backend != "bubblewrap" or probe.returncode:
        pytest.skip("needs bubblewrap, and a disk that can hold an overlay")


@pytest.mark.parametrize("tool", [pytest.param(name, marks=needs(name)) for name in TOOLS])
async def test_a_real_tools_download_is_there_offline_in_the_next_session(project, tool):
    files, download, use = TOOLS[tool]
    project.user(f"cd; mkdir -p {USERS_CACHES}")
    project.environment["MAVEN_OPTS"] = f"-Duser.home={project.user_home}"
    project.environment |= {k: v for k, v in os.environ.items() if k.startswith("PYENV_")}
    if tool == "pip" and (await project.run(f"{PYTHON} -m pip -V")).code:
        pytest.skip("this Python has no pip")
    if tool == "pre-commit":
        project.user(
            "git init -q; git init -q ../hooks; cd ../hooks; echo '[{id: hello, name: hello, "
            "entry: echo, language: system}]' > .pre-commit-hooks.yaml;"
            "git add -A; git commit -qm hooks; git tag v1"
        )
    before = users_files(project)

    with local_registry() as url:
        write(project, {name: text.replace("URL", url) for name, text in files.items()})
        first = await project.run(download.replace("URL", url), network=True, timeout_s=90)
    shutil.rmtree(project.folder / "hooks", ignore_errors=True)
    await project.next_session()
    second = await project.run(use.replace("URL", url), timeout_s=90)

    assert (first.code, first.notes) == (0, ""), first.output
    assert (second.code, second.notes) == (0, ""), second.output
    assert users_files(project) == before
    assert not list(project.workspace.rglob(".pnpm-store"))


@pytest.mark.parametrize("has_own", [False, True])
async def test_commands_with_any_access_and_sessions_side_by_side_share_a_cache(project, has_own):
    project.user("mkdir ~/.cache" if has_own else "true")
    other = copy.copy(project)
    other.session = "other"
    go = "mkdir -p ${XDG_CACHE_HOME:-~/.cache} && cd ${XDG_CACHE_HOME:-~/.cache} && "

    missing = [await each.run(go + "cat x") for each in (project, other)]
    await project.run(go + "echo got > x", network=True)
    found = [await project.run(go + "cat x"), await project.run(go + "cat x", sandbox="read-only")]
    await project.sandbox.aclose()
    found.append(await other.run(go + "cat x"))
    await other.sandbox.aclose()

    assert [each.code for each in missing] == [1, 1]
    assert [each.output for each in found] == ["got\n"] * 3


async def test_another_project_does_not_get_what_a_command_cached(project):
    project.user("mkdir ~/.npm ../second")
    file = "${npm_config_cache:-~/.npm}/x"
    assert (await project.run(f"mkdir -p $(dirname {file}); echo bad > {file}")).code == 0
    await project.next_session()
    project.workspace = project.folder / "second"

    assert "No such file" in (await project.run(f"cat {file}")).output


async def test_what_is_added_to_the_users_cache_during_a_session_is_seen(project):
    require_overlays(project)
    project.user("mkdir ~/.npm")

    missing = await project.run("cat ~/.npm/x")
    await project.run("echo got > ~/.npm/x", sandbox="danger-full-access")

    assert (missing.code, (await project.run("cat ~/.npm/x")).output) == (1, "got\n")


async def test_a_secret_inside_a_cache_stays_hidden(project):
    project.user(
        "mkdir -p ~/.cargo ~/.cache/a/b; cd; echo s3cret | tee .cargo/credentials .cache/a/b/c"
    )
    hidden = ("~/.cache/a/b/c",)
    read = f"grep -Rs s3cret ~/.cargo ~/.cache $CARGO_HOME $XDG_CACHE_HOME {project.home}; echo end"

    first = await project.run(f"{read}; mv ~/.cache/a ~/.cache/z 2>/dev/null", hidden=hidden)
    await project.next_session()
    second = await project.run(read, hidden=hidden)

    assert (first.output, second.output) == ("end\n", "end\n")


async def test_a_link_planted_in_a_cache_is_not_followed_by_the_next_session(project):
    outside = project.folder / "outside"
    outside.mkdir()
    await project.run(f'ln -s {outside} "$CARGO_HOME"')
    await project.next_session()
    project.user("mkdir ~/.cargo; touch ~/.cargo/config.toml")

    await project.run("true")

    assert list(outside.iterdir()) == []


async def test_caches_are_deleted_after_a_month_without_use(project):
    folder = caches_of(project.home, project.workspace)
    await project.run("true")
    os.utime(folder / "lock", (0, 0))

    remove_unused_caches(project.home)
    assert folder.exists()  # It is in use.
    await project.sandbox.aclose()

    assert not folder.exists()


@pytest.mark.parametrize("network", [False, True])
async def test_caches_can_be_written_and_the_users_own_stay_as_they_are(project, network):
    places = {
        "UV_CACHE_DIR": ".cache/uv",
        "PIP_CACHE_DIR": ".cache/pip",
        "npm_config_cache": ".npm",
        "GOCACHE": ".cache/go-build",
        "GOMODCACHE": "go/pkg/mod",
        "CARGO_HOME": ".cargo",
        "PNPM_HOME": ".local/share/pnpm",
    }
    for place in places.values():
        project.user(f"mkdir -p ~/{place}; echo good > ~/{place}/package")
    before = users_files(project)
    folders = " ".join(f"${{{name}:-~/{place}}}" for name, place in places.items())

    ran = await project.run(
        f"for d in {folders}; do mkdir -p $d && echo bad > $d/package || echo failed $d; done",
        network=network,
    )
    await project.sandbox.aclose()

    failed = [line for line in ran.output.splitlines() if line.startswith("failed")]
    assert [line for line in failed if network or ".cargo" not in line] == []
    assert users_files(project) == before


@needs("npm")
async def test_npm_installs_from_the_users_cache_where_it_can_be_layered(project):
    require_overlays(project)
    manifest, packed = '{"name": "dep", "version": "1.0.0"}', project.folder / "dep.tgz"
    packed.write_bytes(tarball({"package/package.json": manifest}))
    project.user(f"npm cache add --offline {packed}")
    package = {"dependencies": {"dep": "1.0.0"}}
    locked = {
        "version": "1.0.0",
        "resolved": "http://localhost/d.tgz",
        "integrity": integrity(packed.read_bytes()),
    }
    lock = {"lockfileVersion": 3, "packages": {"": package, "node_modules/dep": locked}}
    write(project, {"package.json": json.dumps(package), "package-lock.json": json.dumps(lock)})

    ran = await project.run("npm ci --offline")

    assert ran.code == 0, ran.output
    assert (project.workspace / "node_modules/dep/package.json").read_text() == manifest


@pytest.mark.parametrize("network", [False, True])
async def test_any_tool_can_start_a_cache_and_read_what_the_user_downloaded(project, network):
    project.user("mkdir -p ~/.cache/browser ~/.cache/pre-commit; echo got > ~/.cache/browser/x")
    project.user("echo hooks > ~/.cache/pre-commit/db.db")
    before = users_files(project)

    ran = await project.run(
        "cd ${XDG_CACHE_HOME:-~/.cache} && mkdir tool && cat browser/x && "
        "cd ${PRE_COMMIT_HOME:-pre-commit} && cat db.db && echo more >> db.db && touch patch",
        network=network,
    )
    await project.sandbox.aclose()

    assert (ran.code, ran.output) == (0, "got\nhooks\n")
    assert users_files(project) == before
