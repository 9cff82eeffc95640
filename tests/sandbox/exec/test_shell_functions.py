"""Functions from the user's start-up files work, and cost nothing unless a command calls one."""

import pytest

pytestmark = pytest.mark.anyio

BASHRC = r"""
case $- in *i*) ;; *) return;; esac
echo welcome; echo x >> $TMPDIR/read
VERSIONS=/opt/versions KEY=sk-123456789
_nvm_path() { PATH="$VERSIONS/$1:$PATH"; echo "it's \\ $1$KEY"; }
nvm() { _nvm_path "$2"; ls -d /; }
ls() { echo replaced; }
conda() { export CONDA_DEFAULT_ENV=$2; }
"""


@pytest.fixture
def project(project):
    (project.user_home / ".bashrc").write_text(BASHRC)
    project.secrets = ["sk-123456789"]
    return project


async def test_a_function_changes_the_shell_of_the_command_that_calls_it(project):
    ran = await project.run("cd . && nvm use 18 && echo ${PATH%%:*} $LINENO")

    assert ran.output == "it's \\ 18\n/\n/opt/versions/18 1\n"


async def test_a_function_wins_over_its_program_only_where_it_has_to(project):
    project.install("conda", "#!/bin/sh\necho program")

    ran = [await project.run(f"conda {c}; echo $CONDA_DEFAULT_ENV") for c in ("activate a", "list")]

    assert [each.output for each in ran] == ["a\n", "program\n\n"]


async def test_the_start_up_file_is_read_once_and_only_when_it_is_needed(project):
    before = await project.run("cat <<E >/dev/null\nnvm use\nE\nls $TMPDIR")
    unknown = await project.run("no-such-program")
    after = await project.run("nvm use 1 >/dev/null; cat $TMPDIR/read")

    assert ("read" in before.output.split(), unknown.code, after.output) == (False, 127, "x\n")


async def test_nvm_is_found_for_a_user_of_another_shell(project):
    project.user("cd; rm .bashrc; mkdir .nvm; echo 'nvm() { echo using $2; }' > .nvm/nvm.sh")

    assert (await project.run("nvm use 18")).output == "using 18\n"
