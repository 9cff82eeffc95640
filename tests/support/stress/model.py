"""A scripted model whose steps take long enough to be interrupted."""

import os
import re

from support.rules import check_request
from support.scripted_provider import HttpError, Patch, Reply, Usage
from support.stress.project import BODY, LINES
from support.team import delegate
from support.user import DONE, shell

STEPS = ("stream", "command", "command", "patch", "commit", "team", "fill the window")


class Model:
    """Takes the steps in `plan`, and then ends the turn."""

    def __init__(self, project, owner, generator):
        self.project, self.owner, self.generator = project, owner, generator
        self.plan, self.faults = [], []

    def __call__(self, request):
        if len(request.body) < int(request.headers["content-length"]):
            return HttpError(400, "its sender was killed")
        try:
            check_request(request.body)
            if b"replaced by your summary" in request.body:
                return Reply(text=["So far. "] * 20, reasoning="Hm.", pace_s=0.002)
            if "delegate" not in request.tools:
                return self._as_subagent(request)
            self.project.check_recovered(self.owner)
            step = self.plan.pop(0).replace(" ", "_") if self.plan else None
            return getattr(self, f"_{step}")(self.project.stamp(self.owner)) if step else DONE
        except Exception as fault:  # This is the provider's thread, where nobody would see it.
            self.faults.append(fault)
            return HttpError(400, str(fault))

    def _stream(self, stamp):
        calls = self._running(stamp, "true").calls
        return Reply(text=["word "] * 15, reasoning=["hm "] * 15, calls=calls, pace_s=0.002)

    def _fill_the_window(self, stamp):
        return Reply(calls=self._running(stamp, "seq 300").calls, usage=Usage(input=950_000))

    def _command(self, stamp):
        own, stage, pick = self.owner, f".stage/{stamp}", self.generator.choice
        odd = [
            f"chmod {pick(['600', '755'])} {own}/odd/tool",
            f"ln -s {stamp} {stage}/link && mv -T {stage}/link {own}/odd/link",
            f"mv {own}/odd/d-* {own}/odd/d-{stamp}",
            f"rm -f {own}/odd/link",
            f"sed 's/^{own}=.*/{own}={stamp}/' board > {stage}/board && mv {stage}/board board",
        ]
        rewrites = [self._rewrite(stamp, f"{own}/bulk/{n}", self.project.width) for n in range(2)]
        steps = [rewrites[0], *self.generator.sample(odd, 3), "sleep 0.02", rewrites[1]]
        stubborn = pick(["", "", "trap '' TERM; "])
        script = f"{stubborn}setsid sleep 60 & {' && '.join(steps)}; kill -9 $!; wait"
        return self._running(stamp, script)

    def _commit(self, stamp):
        return shell(f"git add {self.owner} && git commit -qm {stamp}")

    def _patch(self, stamp):
        own, project = self.owner, self.project
        lines = [f"*** Update File: board\n@@\n-{own}={project.board()[own]}\n+{own}={stamp}"]
        for name in os.listdir(project.path / own / "src"):
            path = f"{own}/src/{name}"
            if name.startswith("added"):
                lines.append(f"*** Delete File: {path}")
                continue
            move = f"*** Move to: {own}/src/moved-{stamp}\n" * name.startswith("moved")
            lines.append(f"*** Update File: {path}\n{move}@@\n-{project.stamp_in(path)}\n+{stamp}")
        lines.append(f"*** Add File: {own}/src/added-{stamp}")
        lines += [f"+{line}" for line in (stamp, *BODY.split())]
        return Reply(calls=[Patch("\n".join(["*** Begin Patch", *lines, "*** End Patch"]))])

    def _team(self, stamp):
        return delegate(*(("implementer", f"Fill {self.owner}/team/{n}.") for n in range(2)))

    def _resume_team(self, stamp):
        return delegate(resume=True)

    def _as_subagent(self, request):
        if b".stage/" in request.body.partition(b"Fill ")[2]:
            return DONE
        folder, stamp = re.search(rb"Fill (\S+)\.", request.body)[1], self.project.stamp(self.owner)
        return self._running(stamp, self._rewrite(stamp, folder.decode(), self.project.width // 3))

    def _running(self, stamp, script):
        return shell(f"echo {stamp} >> {self.project.marks}; {script}")

    def _rewrite(self, stamp, folder, count):
        stage = f".stage/{stamp}/new"
        return (
            f"mkdir -p {stage} {folder} && {{ echo {stamp}; seq {LINES}; }} "
            f"| tee {stage}/{{0..{count - 1}}} > /dev/null && mv {stage}/* {folder}"
        )
