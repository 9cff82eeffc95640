"""Eight sessions share a folder and a store, with kills and undos, while `gc` runs."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

from support.stress import orphans, phases
from support.stress.project import START, Project, check_same
from support.stress.worker import working

SESSIONS = 8


def stress_test(folder, backend, generator, runs, tally):
    project = Project(folder, backend, sessions=SESSIONS, width=9)
    with ExitStack() as stack, ThreadPoolExecutor(SESSIONS) as pool:
        workers = [stack.enter_context(working(project, o, generator)) for o in project.owners[1:]]
        running = [pool.submit(_work, worker, runs) for worker in workers]
        while wait(running, timeout=1).not_done:
            project.run("gc").expect()
            tally["runs of gc"] += 1
        for each in running:
            tally.update(each.result())
        orphans.check_none_stays()
        project.check_whole()
        for worker in generator.sample(workers, SESSIONS):
            _check_attribution(worker)
            _check_rolls_back_its_own(worker, workers)
    check_same(project.files(), project.expected, "it should be the start")
    project.check_nothing_left()


def _work(worker, runs):
    tally, project = Counter(), worker.project
    worker.steps = [step for step in worker.steps if step != "commit"]
    worker.begin()
    for _ in range(runs):
        worker.run_and_kill(tally)
        if worker.phase == "idle" or worker.generator.random() < 0.15:
            worker.succeed(*worker.prompt())
            before = project.share_of(worker.owner)
            worker.succeed(*worker.prompt("patch", "command"))
            worker.succeed("undo", worker.id)
            check_same(project.share_of(worker.owner), before, "undo should take the turn back")
            tally["whole turns undone"] += 1
    worker.resume_and_check()
    return tally


def _check_attribution(worker):
    for event in phases.events_in(worker.log.read_bytes()):
        if event["type"] == "checkpoint" and event["cause"] != "outside":
            tops = {change["path"].split("/")[0] for change in event.get("changes", ())}
            assert tops <= {worker.owner, "board"}, (
                f"event {event['seq']} of {worker.owner} ({event['cause']}) claims {tops}"
            )


def _check_rolls_back_its_own(worker, workers):
    project, owner = worker.project, worker.owner
    wanted = {each.owner: project.share_of(each.owner) for each in workers}
    start = {name: entry for name, entry in project.expected.items() if f"{owner}/" in name}
    wanted[owner] = start | {"board": START}
    worker.roll_back()
    for each, share in wanted.items():
        check_same(project.share_of(each), share, f"{owner} should take back only its own")
