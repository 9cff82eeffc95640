"""One session is killed again and again, and its user edits files in between."""

from support.stress import orphans
from support.stress.project import Project, check_same
from support.stress.worker import working


def stress_test(folder, backend, generator, runs, tally):
    project = Project(folder, backend)
    with working(project, "s0", generator) as worker:
        worker.begin()
        for _ in range(runs):
            worker.run_and_kill(tally)
            after_a_fault(worker)
        at_the_end(worker)


def after_a_fault(worker):
    orphans.check_none_stays()
    worker.project.check_whole()
    if worker.generator.random() < 0.5:
        # Nothing can tell a cut-off command's lines from those that the user then adds.
        in_doubt = worker.phase in ("command", "recovery")
        worker.project.edit_as_user(worker.generator, board=not in_doubt)


def at_the_end(worker):
    project = worker.project
    worker.resume_and_check()
    worker.roll_back()
    orphans.check_none_stays()
    project.check_whole()
    check_same(project.files(), project.expected, "it should be the start, with the user's edits")
    project.check_nothing_left()
    project.check_git_is_at_the_start()
