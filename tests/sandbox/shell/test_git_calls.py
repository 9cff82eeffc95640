import pytest

from refold.sandbox.shell.git_calls import is_plain_git_write


@pytest.mark.parametrize(
    "command",
    [
        "git add -A",
        "git add . && git commit -m 'a; rm -rf b' && git status --short",
        "cd sub; git -C .. --no-pager stash pop 2>&1 | tail -3\ngit log -1 >/dev/null # check",
        "git commit -m \"$(cat <<'EOF'\nIt's $(not) run\nEOF\n)\"",
        "git commit -F - <<'EOF' && git log -1\n`text`\nEOF",
        'git commit -m "two\n\nlines, \\"quoted\\""',
        "GIT_EDITOR=true git rebase --continue",
        'git -c user.name="A B" -c user.email=a@example.com commit -m one',
        "git reset --hard HEAD@{1}",
        "git checkout stash@{0} -- *.py",
        "git add \\\n  a b",
        "git branch -d merged || true",
        "pytest -q && git commit -am done",
        "git stash && make test; git stash pop",
        'for f in *.py; do git add "$f"; done',
        "echo build >> .gitignore && git add .gitignore",
        "git pull --rebase origin main",
        "git submodule update --init",
        "git config user.name Me",
        "uv run pre-commit run -a",
        "npm version patch",
    ],
)
def test_everyday_git_is_plain(command):
    assert is_plain_git_write(command)


@pytest.mark.parametrize(
    "command",
    [
        "git status && git log --grep add",
        "echo git add",
        "git config core.fsmonitor x",
        "cat .pre-commit-config.yaml",
        "cp x .git/hooks/pre-commit",
        "git add . && git gc --prune=now",
        "git add . && git reflog expire --all",
        "git add . && git update-ref -d refs/heads/side",
        "git stash clear",
        "git stash cl\\ear",
        "git stash $(echo clear)",
        "git branch -D side",
        "git branch -d --force side",
        "git add $(rm -rf .git)",
        "git commit -F - <<'EOF' && rm -rf .git\ntext\nEOF",
        "git add . > .git/HEAD",
    ],
)
def test_pruning_and_handling_gits_folder_are_not(command):
    assert not is_plain_git_write(command)
