"""Acts on a verdict: asks the user if that is needed, and logs the decision."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from refold.events.access import Access
from refold.events.errors import RefoldError
from refold.events.files import (
    NOT_READ,
    NOT_THE_USERS,
    FileChange,
    decode_path,
    encode_path,
    shown_path,
    some_paths,
)
from refold.events.log.journal import Journal
from refold.events.team import SHARED_GRANT
from refold.events.types import ApprovalDecided
from refold.events.values import ToolCall
from refold.runtime.checkpointer import Checkpointer
from refold.runtime.config.settings import Settings
from refold.runtime.permissions.data_loss import may_destroy
from refold.runtime.permissions.judge import Case, Judge, Reach, Verdict
from refold.runtime.permissions.modes import in_force
from refold.runtime.permissions.questions import Approver, Decision, Question
from refold.sandbox.exec import Sandbox


class Denied(RefoldError):
    """Raised when a call may not run. The message is for the model."""


class Gate:
    """Checks each action before it runs, and raises `Denied` if it may not.

    Only `loss` is called while the workspace is locked.
    """

    def __init__(
        self,
        journal: Journal,
        workspace: Path,
        settings: Settings,
        checkpoints: Checkpointer,
        sandbox: Sandbox,
        approver: Approver | None,
        save_rules: Callable[[Sequence[str], str], None],
    ) -> None:
        self._journal, self._workspace, self._checkpoints = journal, workspace, checkpoints
        self._sandbox, self._approver, self._save_rules = sandbox, approver, save_rules
        self.judge = Judge(settings, workspace)

    @property
    def access(self) -> Access:
        """The access that is in force now."""
        return in_force(self._journal.state.authority.access or Access(), self.judge.hidden)

    @property
    def case(self) -> Case:
        return Case(
            self.access, self._journal.state.authority.grants, self._checkpoints.uncovered_paths
        )

    async def tool(self, call: ToolCall, asks: str | None = None) -> None:
        verdict = self.judge.tool(call.name, self.case, asks)
        await self.enforce(call.id, verdict, f"{call.name} {call.arguments}")

    async def judge_command(self, command: str, workdir: Path, reach: Reach = "command") -> Verdict:
        """Judge a command. If its writes will be recorded, undo also covers ignored files."""
        if self.access.sandbox == "read-only":
            return self.judge.command(command, workdir, reach, self.case)
        await self._checkpoints.ensure_scanned(afresh=may_destroy(command))
        if self._checkpoints.is_partial and await self._needs_every_path(command, workdir, reach):
            await self._checkpoints.before()
        verdict = self.judge.command(command, workdir, reach, case := self.case)
        is_doubted = verdict.answer == "ask" and verdict.kind != "leave sandbox"
        if is_doubted and await self._sandbox.records_writes(case.access):
            unrecorded = {p: why for p, why in case.uncovered_paths.items() if why in NOT_THE_USERS}
            case = replace(case, uncovered_paths=unrecorded)
            return self.judge.command(command, workdir, reach, case)
        return verdict

    async def _needs_every_path(self, command: str, workdir: Path, reach: Reach) -> bool:
        """Say whether a verdict may depend on the parts of the workspace that are not read yet."""
        case = self.case
        if reach == "leave sandbox" or not await self._sandbox.records_writes(case.access):
            return True
        unread = {path: why for path, why in case.uncovered_paths.items() if why == NOT_READ}
        judge = partial(self.judge.command, command, workdir, reach)
        return judge(replace(case, uncovered_paths=unread)) != judge(
            replace(case, uncovered_paths={})
        )

    async def loss(self, call_id: str, command: str, path: str, reason: str) -> bool:
        """Ask whether a paused command may destroy a file that cannot be saved."""
        name = shown_path(encode_path(path))
        why = f"it is about to change {name}, which undo could not bring back: {reason}"
        verdict = Verdict("ask", why=why, kind="data loss", fix="--permission full")
        try:
            await self.enforce(call_id, verdict, command)
        except Denied:
            return False
        return True

    async def command(
        self,
        call_id: str,
        command: str,
        workdir: Path,
        reach: Reach,
        reason: str,
        writable: Sequence[str] = (),
    ) -> tuple[str, Access]:
        """Approve a command. Return its text, which the user may edit, and the access that it gets.

        `writable` are the real paths of extra folders that it asks to write.
        """
        verdict = await self.judge_command(command, workdir, reach)
        if writable and verdict.answer != "deny" and verdict.kind != "leave sandbox":
            # A folder such as the home folder is as good as no sandbox, so the same rules apply.
            leaving = await self.judge_command(command, workdir, "leave sandbox")
            verdict = _writing_outside(leaving, verdict, writable)
        if reason and verdict.answer == "ask":
            verdict = replace(verdict, why=f"{verdict.why}. The model says: {reason[:500]!r}")
        if edited := (await self.enforce(call_id, verdict, command)).command:
            command = edited
            if (again := self.judge.command(edited, workdir, reach, self.case)).answer == "deny":
                await self.enforce(call_id, again, edited)
        access = self.access
        if verdict.kind == "leave sandbox":
            return command, replace(access, sandbox="danger-full-access", network=True, hidden=())
        network = access.network or reach == "network"
        return command, replace(access, network=network, writable=(*access.writable, *writable))

    async def input(self, call_id: str, text: str, workdir: Path, reach: Reach) -> None:
        """Approve input for a job. The job may be a shell, so the input is judged as a command."""
        verdict = await self.judge_command(text, workdir, reach)
        await self.enforce(call_id, replace(verdict, kind="input", offer=()), text)

    async def judges_patches(self, call_id: str) -> bool:
        """Return whether patches must be checked with `patch`. Raise if none may be applied."""
        await self.refuse_if_read_only(call_id)
        await self._checkpoints.ensure_scanned()
        return self.judge.may_stop_patches(self.case)

    async def patch(
        self, call_id: str, changes: Sequence[FileChange], diff: Callable[[], str]
    ) -> None:
        paths = [self._workspace / decode_path(change.path) for change in changes]
        verdict = self.judge.patch(paths, self.case)
        subject = diff() if verdict.answer == "ask" and self._approver else ""
        await self.enforce(call_id, verdict, subject, changes)
        await self.refuse_if_read_only(call_id)  # The mode may have changed in the meantime.

    async def plan(self, text: str, call_id: str = "") -> Decision:
        """Ask the user to accept a plan. A refusal is returned, and not raised."""
        if not self._approver:
            return Decision(allowed=False)
        why = "accepting the plan leaves plan mode and starts the work"
        question = Question(call_id=call_id, kind="plan", subject=text, why=why)
        return await self._ask(self._approver, question, "the plan")

    def share(self, call_id: str, rules: tuple[str, ...]) -> None:
        """Extend the rules that the user granted a subagent to its parent and other subagents."""
        if rules:
            self._journal.append(
                ApprovalDecided(
                    call_id=call_id,
                    decision="allowed",
                    by="user",
                    asked=SHARED_GRANT,
                    rule=", ".join(rules),
                    scope="session",
                    granted=rules,
                )
            )

    async def trust(self, question: Question) -> Decision | None:
        """Ask the user whether to trust the project. Return None if nobody can be asked."""
        asked = f"trust: {question.why}"
        return await self._ask(self._approver, question, asked) if self._approver else None

    async def enforce(
        self, call_id: str, verdict: Verdict, subject: str, changes: Sequence[FileChange] = ()
    ) -> Decision:
        # Never shorten this, because masking would not recognise a secret that was cut in two.
        in_brief = some_paths([change.path for change in changes]) if changes else subject
        asked = f"{verdict.kind}: {in_brief}"
        if verdict.answer == "ask" and self._approver:
            question = Question(
                call_id=call_id,
                kind=verdict.kind,
                subject=subject,
                why=verdict.why,
                rules=verdict.offer,
                changes=tuple(changes),
            )
            decision = await self._ask(self._approver, question, asked)
            if not decision.allowed:
                said = (
                    f"They say: {decision.reason}" if decision.reason else "Do not work around it."
                )
                raise Denied(f"The user refused this, so nothing was done. {said}")
            return decision
        allowed = verdict.answer == "allow"
        if verdict.by or not allowed:
            self._journal.append(
                ApprovalDecided(
                    call_id=call_id,
                    decision="allowed" if allowed else "denied",
                    by=verdict.by or "headless",
                    asked=asked,
                    rule=verdict.rule,
                    reason=verdict.why,
                )
            )
        if not allowed:
            raise Denied(_refusal(verdict))
        return Decision(allowed=True)

    async def refuse_if_read_only(self, call_id: str) -> None:
        if (access := self.access).sandbox == "read-only":
            mode = "plan" if access.permission == "plan" else "read-only"
            flag = "--permission auto" if mode == "plan" else "--sandbox workspace-write"
            why = f"no file may change in {mode} mode, which {flag} ends"
            await self.enforce(call_id, Verdict("deny", "mode", mode, why, "patch"), "any file")

    async def _ask(self, approver: Approver, question: Question, asked: str) -> Decision:
        self._journal.sync()  # The user may take hours to answer.
        decision = await approver(question)
        edited = (decision.command or "").strip() if question.editable else ""
        edited = edited if decision.allowed and edited != question.subject.strip() else ""
        # The offered rules describe the model's command, so an edited one is only allowed once.
        scope = decision.scope if decision.allowed and question.rules and not edited else "once"
        reason = decision.reason
        if scope in ("project", "always"):
            try:
                self._save_rules(question.rules, scope)
                self.judge.allowed += question.rules
            except RefoldError as error:
                scope, reason = "session", f"It could not be saved: {error}"
        self._journal.append(
            ApprovalDecided(
                call_id=question.call_id,
                decision="allowed" if decision.allowed else "denied",
                by="user",
                asked=asked,
                rule="" if scope == "once" else ", ".join(question.rules),
                scope="always" if scope == "project" else scope,
                reason=reason or "in this project only" * (scope == "project"),
                command=edited or None,
                granted=question.rules if scope == "session" else (),
            )
        )
        return replace(decision, scope=scope, command=edited or None)


def _writing_outside(leaving: Verdict, usual: Verdict, folders: Sequence[str]) -> Verdict:
    """Reword the verdict on leaving the sandbox. One answer also covers the `usual` question."""
    if leaving.answer == "deny":
        return leaving
    names = [shown_path(encode_path(folder)) for folder in folders]
    why = f"it asks to write {', '.join(names)}, which undo does not cover"
    fix = " ".join(f"--writable {name}" for name in names)
    if usual.answer == "ask":
        why, fix = f"{why}; {usual.why}", f"{fix} with {usual.fix}"
    return replace(leaving, kind="write outside", why=why, fix=fix)


def _refusal(verdict: Verdict) -> str:
    if verdict.answer == "deny":
        return f"Denied, so nothing was done: {verdict.why}. Do not work around it."
    return (
        f"Denied, so nothing was done: it needs approval and nobody can be asked. {verdict.fix} "
        f"would allow it. Why: {verdict.why}. Do not work around it; tell the user."
    )
