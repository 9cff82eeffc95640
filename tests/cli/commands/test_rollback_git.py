"""`--git`: git itself checks the repository after every move."""

import json
import re
import shutil
import subprocess

import anyio
import pytest

from refold.runtime import RefoldError, Session
from support.user import DONE, shell, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")

LINES = "".join(f"line {number}\n" for number in range(1, 21))
COMMIT = "echo more >> a.txt && git commit -qam Agent"


def turn(user, *commands):
    resume = "last" if user.logs() else None
    user.work("Go.", [*map(shell, commands), DONE], resume=resume)


def move(user, to="undo", **options):
    async def move():
        async with Session(user.project, resume="last", environment=user.env) as session:
            return await session.rollback(to, **options)

    return anyio.run(move)


def sh(user, script):
    options = {"cwd": user.project, "env": user.env, "text": True, "stderr": subprocess.STDOUT}
    return subprocess.check_output(["sh", "-ec", script], **options)


def everything(user):
    """The files, and all that git says about its refs, index, stash and unfinished work."""
    report = sh(
        user,
        "git fsck --no-dangling; git show-ref --head --heads --tags; git ls-files --stage -v;"
        "git stash list --format='%H %gs'; git status --untracked-files=all; git diff --cached;"
        "find .git -name '*.lock' -o -name 'refold*'",
    )
    return re.sub("detached (at|from) .*", "detached", report), user.files()  # From the reflog.


def start(user, *init):
    (user.home.parent / ".gitconfig").write_text("[user]\nname = T\nemail = t@example.invalid\n")
    for name in ("a.txt", "b.txt", "dir/c.txt"):
        user.write(name, LINES)
    user.git("init", "-qb", "main", *init)
    sh(user, "git add .; git commit -qm Start")


@pytest.fixture
def repository(user):
    """A history with a remote, a second branch, two stashes, and a partly staged file."""
    start(user)
    sh(
        user,
        "git switch -qc side; sed -i '1s/.*/side/' dir/c.txt; git commit -qam Side;"
        "git tag -am1 v1;"
        "git switch -q main; sed -i '1s/.*/main/' dir/c.txt; git commit -qam Main;"
        "git clone -q --bare . ../remote.git; git remote add origin ../remote.git; git fetch -q;"
        "for n in 1 2; do echo $n >> b.txt; git stash -q; done; git pack-refs --all;"
        "echo staged >> b.txt; git add b.txt; echo unstaged >> b.txt",
    )


@pytest.fixture(params=["recorded", "compared"])
def both_ways(request, user):
    user.configure(f"record_writes = {json.dumps(request.param == 'recorded')}\n")


@pytest.mark.usefixtures("repository")
@pytest.mark.parametrize(
    "commands",
    [
        [COMMIT, "touch new && git add -A && git commit -qm Second && git tag -am2 v2"],
        ["git switch -qc feature/x && " + COMMIT, "git commit -q --amend -m Amended"],
        ["git reset -q --hard HEAD~1", "git branch -m side renamed && git tag -d v1"],
        ["git reset -q && touch later && git add -N later && git rm -q --cached a.txt"],
        ["git stash -q && git switch -q --detach side && " + COMMIT],
        ["git stash drop -q 'stash@{1}' && git stash -q", "git stash pop -q && git stash drop -q"],
        ["git stash -q && git merge side"],
        ["git stash -q && git rebase side"],
        ["git stash -q && git rebase -X theirs origin/side && git switch -qc new origin/side"],
    ],
    ids=lambda commands: commands[0][:40],
)
def test_undo_and_redo_restore_all_of_it(user, commands):
    before = everything(user)
    turn(user, *commands)
    after = everything(user)
    assert after[0] != before[0]

    assert move(user, git=True).conflicts == ()
    assert everything(user) == before
    assert move(user, "redo").conflicts == ()
    assert everything(user) == after


@pytest.mark.usefixtures("repository")
class TestWhatIsNeverMoved:
    @pytest.mark.parametrize(
        ("by_user", "reason"),
        [
            ("git push -q origin main", "has been pushed to origin/main"),
            ("git push -q origin main:review", "has been pushed to origin/review"),
            ("git commit -q --allow-empty -m Mine", "you have committed to it"),
            ("git commit -q --amend -m Mine", "you have committed to it"),
            ("git tag -am1 release", "release is built on"),
            (
                "git switch -qc mine; GIT_COMMITTER_DATE=2001-01-01T00:00 git commit -q "
                "--allow-empty -m Mine; git switch -q main",
                "mine is built on",
            ),
            ("git worktree add -q --detach ../other", "a detached HEAD is built on"),
            ("git merge side || true", "in progress"),
        ],
    )
    def test_a_commit_that_was_pushed_or_built_on(self, user, by_user, reason):
        turn(user, COMMIT)
        sh(user, by_user)
        before = everything(user), user.logged()

        assert reason in move(user, git=True, force=True).conflicts[0].reason
        assert (everything(user), user.logged()) == before

    @pytest.mark.parametrize(
        ("by_user", "reason"),
        [
            ("touch mine; git add mine; git commit -qm Mine", "you have committed to it"),
            ("git branch -f main origin/side", "it has moved since"),
            ("git switch -qc other", "you have switched"),
            ("git worktree add -q ../other main", "checked out in another working tree"),
        ],
    )
    def test_a_switch_after_which_a_branch_has_moved(self, user, by_user, reason):
        turn(user, "git switch -q side")
        sh(user, by_user)

        assert reason in move(user, git=True).conflicts[0].reason

    @pytest.mark.usefixtures("both_ways")
    def test_a_commit_that_the_agent_pushed(self, user):
        sh(user, "echo remote.git >> .git/info/exclude; mv ../remote.git .")
        user.git("remote", "set-url", "origin", "remote.git")
        turn(user, f"{COMMIT} && git push -q origin main:review && git fetch -q")

        refused = user.run("undo", "--git").expect(1).err
        assert "pushed to origin/review" in refused and "Without --git" in refused
        assert "git reset" not in user.run("undo").out

    def test_a_merge_that_was_pushed(self, user):
        sh(
            user,
            "git stash -q; git switch -qc ahead; git commit -qm1 --allow-empty; git switch main",
        )
        turn(user, "git merge -q ahead")
        assert not move(user, git=True, dry_run=True).conflicts

        sh(user, "git push -q origin main")
        assert "pushed" in move(user, git=True).conflicts[0].reason

    def test_what_the_user_does_to_git_while_a_command_runs(self, user):
        script = [shell(f"touch up; until [ -e go ]; do sleep .02; done; {COMMIT}"), DONE]
        with user.asking("Go.", script) as process:
            wait_until((user.project / "up").exists)
            if not user.events("tool_started")[0]["confinement"].get("recorded"):
                pytest.skip("writes cannot be recorded here")
            sh(user, "git commit -qm Mine; touch mine; git add mine; git branch also; touch go")
            mine = user.git("rev-parse", "HEAD")
            process.wait()

        assert not move(user, git=True).conflicts
        assert user.git("rev-parse", "HEAD", "also").split() == [mine, mine]
        assert user.git("diff", "--cached", "--name-only") == "mine"

    def test_what_the_user_staged_stashed_or_committed_since(self, user):
        turn(user, "touch one two three && git add one two three && git stash drop -q")
        sh(user, "git commit -qm Mine one; echo mine > two; git add two; git stash -q -- b.txt")

        assert move(user, git=True, keep=["one", "two"]).git_plan.kept == ("two",)
        assert user.git("diff", "--cached", "--name-only") == "two"
        stashes = [user.git("show", f"stash@{{{n}}}:b.txt").split()[-1] for n in range(3)]
        assert stashes == ["unstaged", "2", "1"]

    def test_the_log_of_someone_else(self, user):
        turn(user, COMMIT)
        user.run("export", "-o", "../shared.refold").expect()
        user.run("import", "../shared.refold").expect()

        assert "no record" in user.run("undo", "--git").expect(1).err

    def test_an_export_that_withholds_a_file_has_no_trace_of_it_from_git(self, user):
        user.write(".env", "TOKEN=1")
        turn(user, "git add .env")
        staged = user.git("rev-parse", ":.env")

        user.run("export", "-o", "../shared.refold").expect()
        user.run("import", "../shared.refold").expect()
        own, imported = (staged in log.read_text() for log in user.logs())
        assert own and not imported

    def test_a_repository_that_git_is_using(self, user):
        turn(user, COMMIT)
        user.write(".git/index.lock", "")
        before = everything(user)

        with pytest.raises(RefoldError, match="git is using this repository"):
            move(user, git=True)
        assert everything(user) == before


@pytest.mark.usefixtures("repository")
def test_an_undo_without_it_offers_it_and_points_on_any_branch_work(user):
    states = [everything(user)]
    for command in (COMMIT, f"git switch -qc feature && {COMMIT}"):
        turn(user, command)
        states.append(everything(user))
    end = str(user.events()[-1]["seq"])

    assert "1 commit, a branch switch and staging too" in user.run("undo").expect().out
    user.run("redo").expect()
    assert "git: delete branch feature" in user.run("undo", "--git", "--dry-run").expect().out
    assert everything(user) == states[2]
    for point, expected in [("undo", 1), ("start", 0), (end, 2), ("redo", 0), ("redo", 1)]:
        assert move(user, point, git=True).conflicts == ()
        assert everything(user) == states[expected]
    sh(user, "git commit -q --allow-empty -m Mine; git branch feature")
    assert "--no-git" in user.run("redo").expect(1).err
    user.run("rollback", "--to", "start", "--only", "conversation", "--git").expect(2)


@pytest.mark.usefixtures("repository")
@pytest.mark.parametrize("meanwhile", ["", "git push -q origin feature"])
def test_a_killed_undo_is_finished_unless_the_commit_has_been_pushed_since(user, meanwhile):
    before = everything(user)
    turn(user, f"git switch -qc feature && {COMMIT}")
    shutil.copytree(user.project / ".git", user.root / "saved")
    move(user, git=True)
    user.log.write_bytes(b"".join(user.logged().splitlines(keepends=True)[:-1]))
    shutil.rmtree(user.project / ".git")
    shutil.move(user.root / "saved", user.project / ".git")
    sh(user, f"{meanwhile}\necho ref: refs/heads/main > .git/HEAD; echo refold > .git/index.lock")

    run = user.run("undo", "--git").expect(1 if meanwhile else 0)
    if meanwhile:
        assert "not restored: .git" in run.out and user.git("rev-parse", "feature")
        assert not list(user.project.glob(".git/*.lock"))
    else:
        assert everything(user) == before


@pytest.mark.usefixtures("repository")
@pytest.mark.parametrize("operation", ["merge", "rebase"])
def test_the_users_unfinished_operation_comes_back(user, operation):
    sh(user, f"git stash -q; git {operation} side || true")
    before = everything(user)
    turn(user, "echo both > dir/c.txt && git commit -qam Resolved")

    assert not move(user, git=True).conflicts
    assert everything(user) == before


@pytest.mark.parametrize(
    "kind", ["sha256", "index 4", "worktree", "first commit", "shallow", "split"]
)
def test_other_kinds_of_repository(user, kind):
    start(user, *(["--object-format=sha256"] if kind == "sha256" else []))
    setup = {
        "index 4": "git update-index --index-version 4; git update-index --skip-worktree b.txt",
        "first commit": "git update-ref -d HEAD",
        "split": "git update-index --split-index",
        "worktree": "git config extensions.worktreeConfig true; git worktree add -q ../linked",
        "shallow": "git commit -qm2 --allow-empty; git config uploadpack.allowFilter true;"
        "git clone -q --depth 1 --filter=blob:none file://$PWD ../linked",
    }
    sh(user, setup.get(kind, "true"))
    user.project = user.root / "linked" if kind in ("worktree", "shallow") else user.project
    status = "git status --short --branch; git ls-files --stage -v; git fsck --no-dangling"
    sh(user, "touch \"$(printf 'caf\\351')\"")
    before = sh(user, status)
    turn(user, f"git add . && {COMMIT}")

    conflicts = move(user, git=True).conflicts
    if kind == "split":
        assert "split or sparse" in conflicts[0].reason
    else:
        assert not conflicts and sh(user, status) == before


@pytest.mark.usefixtures("repository")
def test_without_recording_the_repository_is_compared(user):
    user.configure("record_writes = false\n")
    commands = [
        "git stash -q && git tag -d v1",
        f"git switch -qc new && {COMMIT}",
        "git merge side",
    ]
    test_undo_and_redo_restore_all_of_it(user, commands)


def test_a_reftable_is_read_but_not_written(user):
    if subprocess.run(["git", "init", "-q", "--ref-format=reftable", user.root / "x"]).returncode:
        pytest.skip("this git has no reftables")
    start(user, "--ref-format=reftable")
    turn(user, COMMIT)

    assert "reftable" in move(user, git=True).conflicts[0].reason
    assert "git reset" not in (shown := user.run("undo", "--dry-run").expect()).out + shown.err

    user.run("fork", "--into", "../copy").expect()
    assert sh(user, "git -C ../copy show-ref") == sh(user, "git show-ref")
    user.run("annotate").expect()
    assert "a.txt" in sh(user, "git notes --ref ai show")

    sh(user, "git switch -qc other; git commit -q --allow-empty -m Mine")
    assert move(user).conflicts
