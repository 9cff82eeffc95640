"""Decides whether a call is allowed, denied or needs approval. It logs and asks nothing."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal

from msgspec import Struct

from refold.events.access import Access
from refold.events.files import Reason
from refold.runtime.config.settings import Settings
from refold.runtime.permissions import rules
from refold.runtime.permissions.data_loss import Losses, may_destroy
from refold.runtime.permissions.programs import stays_local, written_by
from refold.runtime.permissions.questions import Kind
from refold.runtime.permissions.rules import Rule, RuleSet, parse_rule, suggested
from refold.sandbox.shell.analysis import Part, Script, read_script
from refold.sandbox.shell.git_calls import prunes_git

# What a command asks for, from the least access to the most.
Reach = Literal["command", "network", "leave sandbox"]

_FULL = "--permission full"


class Verdict(Struct, frozen=True):
    """The judgement on one call. If it is allowed and `by` is None, no decision was needed."""

    answer: Literal["allow", "ask", "deny"] = "allow"
    by: Literal["rule", "mode", "grant", "hook"] | None = None
    rule: str = ""  # The rule, grant or mode that decided.
    why: str = ""
    kind: Kind = "command"
    fix: str = ""  # How to allow it when nobody can be asked.
    offer: tuple[str, ...] = ()  # The allow rules that would let it run.


class Case(Struct, frozen=True):
    """Everything that a verdict depends on, besides the call and the settings."""

    access: Access  # The access that is in force.
    grants: tuple[str, ...]
    uncovered_paths: Mapping[str, Reason]  # What checkpoints do not cover.


class _Need(Struct, frozen=True):
    """One reason to ask the user, unless an allow rule applies."""

    why: str
    fix: str
    offer: str | None = None
    met_by: Rule | None = None


class Judge:
    def __init__(self, settings: Settings, workspace: Path) -> None:
        self._workspace, self._losses = workspace, Losses(workspace)
        self._ask = RuleSet(rules.from_settings(settings, "ask"))
        self._deny = RuleSet(rules.from_settings(settings, "deny"))
        self.allowed = tuple(rule.text for rule in rules.from_settings(settings, "allow"))
        unreadable = (rule.words[0] for rule in self._deny.every("read"))
        self.hidden = (*settings.values.hidden, *unreadable, *_signing_keys(settings))

    def tool(self, name: str, case: Case, asks: str | None = None) -> Verdict:
        """Judge a call by its tool's name.

        `asks` is `Tool.asks`. Built-in tools are judged again later, by their command or patch.
        """
        ruled = self._by_rule(self._deny.for_tool(name), self._ask.for_tool(name), "tool", case)
        why = asks or _why_ask(case)
        if ruled.answer != "allow" or asks is None or not why:
            return ruled
        if case.access.permission == "full":
            return Verdict(by="mode", rule="full", kind="tool")
        rule = f"tool({name})"
        fix = f"The allow rule {rule} or {_FULL}"
        need = _Need(why, fix, rule, self._allow(case).for_tool(name))
        return self._verdict_for([need], "tool", case)

    def may_stop_patches(self, case: Case) -> bool:
        return case.access.permission == "ask" or self._deny.has("edit") or self._ask.has("edit")

    def patch(self, paths: Sequence[Path], case: Case) -> Verdict:
        denied, asked = (self._for_paths(each, paths) for each in (self._deny, self._ask))
        ruled = self._by_rule(denied, asked, "patch", case)
        if ruled.answer != "allow":
            return ruled
        asks = case.access.permission == "ask"  # Undo covers every file that a patch touches.
        return self._verdict_for(
            [self._edit_need(path, case) for path in paths if asks], "patch", case
        )

    def command(self, text: str, workdir: Path, reach: Reach, case: Case) -> Verdict:
        kinds = ("run", "network", "edit", "text")
        has_rules = any(each.has(*kinds) for each in (self._deny, self._ask))
        if not (has_rules or reach != "command" or _why_ask(case) or may_destroy(text)):
            return Verdict()
        script, access = read_script(text), case.access
        pruning = any(map(prunes_git, script.parts))
        if pruning and access.sandbox == "workspace-write" and access.permission != "full":
            reach = "leave sandbox"  # Every sandbox stops git from pruning its history.
        denied, asked = (
            each.in_text(text) or self._for_script(each, script, workdir, reach)
            for each in (self._deny, self._ask)
        )
        ruled = self._by_rule(denied, asked, reach, case)
        if ruled.answer == "deny":
            return ruled
        if access.permission == "plan" and reach == "leave sandbox":
            return Verdict("deny", "mode", "plan", "plan mode stays in the sandbox", reach)
        if reach == "leave sandbox":
            return _leaving(access, pruning)
        if access.permission == "full":
            return Verdict(by=None if reach == "command" else "mode", rule="full", kind=reach)
        if ruled.answer == "ask":
            return ruled
        return self._verdict_for(list(self._needs(script, workdir, reach, case)), reach, case)

    def _needs(self, script: Script, workdir: Path, reach: Reach, case: Case) -> Iterator[_Need]:
        allow, access = self._allow(case), case.access
        parts = [part for part in script.parts if not part.guessed]

        def need(kind: str, part: Part, why: str, fix: str, *, exact: bool = False) -> _Need:
            if not script.clear or part.guessed:
                return _Need(why, fix)
            return _Need(why, fix, suggested(kind, part, exact=exact), allow.covering(kind, part))

        if reach == "network":
            fix = "--network or --allow-host HOST"
            users = [part for part in parts if not stays_local(part)]
            yield from (need("network", part, "it asks for the network", fix) for part in users)
            if not users:
                yield _Need("it asks for the network", fix)
        if access.sandbox != "read-only":
            for part, lost in self._losses.of(script, workdir, case.uncovered_paths, access):
                why = f"it would destroy {lost}, which a rollback could not bring back"
                if part.is_redirection:
                    yield _Need(why, _FULL)
                else:
                    yield need("run", part, why, _FULL, exact=True)
            for part in filter(prunes_git, script.parts):
                yield need("run", part, "it prunes git's history", _FULL, exact=True)
        if why := _why_ask(case):
            if not script.clear:
                yield _Need(why, _fix(case))
            for part in parts:
                if not part.is_redirection:
                    yield need("run", part, why, _fix(case))
                elif paths := list(written_by(part, script, workdir)):
                    yield from (self._edit_need(path, case) for path in paths)
                else:
                    yield _Need(why, _fix(case))

    def _edit_need(self, path: Path, case: Case) -> _Need:
        inside = path.is_relative_to(self._workspace)
        met_by = self._allow(case).for_path(path, self._workspace)
        return _Need(_why_ask(case), _fix(case), "edit(./**)" if inside else None, met_by)

    def _verdict_for(self, needs: Sequence[_Need], kind: Kind, case: Case) -> Verdict:
        if unmet := [need for need in needs if not need.met_by]:
            offers = tuple(dict.fromkeys(need.offer or "" for need in unmet))
            why = "; ".join(list(dict.fromkeys(need.why for need in unmet))[:3])
            fixes = dict.fromkeys(need.fix for need in unmet)
            fix = _FULL if _FULL in fixes else " with ".join(fixes)
            offer = offers if all(offers) else ()  # Offer rules only if they meet every need.
            return Verdict("ask", why=why, kind=kind, fix=fix, offer=offer)
        used = dict.fromkeys(need.met_by.text for need in needs if need.met_by)
        by: Literal["rule", "grant"] = "rule" if used.keys().isdisjoint(case.grants) else "grant"
        return Verdict(by=by if used else None, rule=", ".join(used), kind=kind)

    def _by_rule(self, denied: Rule | None, asked: Rule | None, kind: Kind, case: Case) -> Verdict:
        if denied:
            return Verdict(
                "deny", "rule", denied.text, f"the user's rules deny {denied.text}", kind
            )
        if asked and case.access.permission != "full":
            return Verdict(
                "ask", None, asked.text, f"the user's rules ask about {asked.text}", kind, _FULL
            )
        return Verdict()

    def _for_script(
        self, among: RuleSet, script: Script, workdir: Path, reach: Reach
    ) -> Rule | None:
        found = among.touching("run", script)
        if not found and reach != "command":
            found = among.touching("network", script)
        if not found and among.has("edit"):
            paths = [path for part in script.parts for path in written_by(part, script, workdir)]
            found = self._for_paths(among, paths)
        return found

    def _for_paths(self, among: RuleSet, paths: Sequence[Path]) -> Rule | None:
        return next(filter(None, (among.for_path(path, self._workspace) for path in paths)), None)

    def _allow(self, case: Case) -> RuleSet:
        return _rule_set(self.allowed + case.grants)


def _signing_keys(settings: Settings) -> list[str]:
    """Name the private key that signs sessions, unless it is in ~/.ssh, which is always hidden."""
    key = settings.values.signing_key
    is_exposed = key and not Path(os.path.abspath(os.path.expanduser(key))).is_relative_to(
        Path.home() / ".ssh"
    )
    return [key.removesuffix(".pub")] if key and is_exposed else []


def _leaving(access: Access, pruning: bool) -> Verdict:
    """Judge a command that asks to leave the sandbox. No rule can allow that in advance."""
    if access.permission == "full" and not access.hidden:
        return Verdict(by="mode", rule="full", kind="leave sandbox")
    why = "it prunes git's history, which only works" if pruning else "it asks to run"
    why += " outside the sandbox, where it can read and change anything"
    fix = _FULL
    if access.hidden:
        why += ", hidden paths too"
        fix += " with no hidden paths"
    return Verdict("ask", why=why, kind="leave sandbox", fix=fix)


def _why_ask(case: Case) -> str:
    """Return the reason why every command and patch needs approval, or "" if there is none."""
    access = case.access
    if access.permission == "ask":
        return "the permission mode is ask"
    over_the_caps = (
        access.sandbox != "read-only" and "over the cap" in case.uncovered_paths.values()
    )
    if access.permission == "auto" and over_the_caps:
        return "the folder is too large for checkpoints to cover, so a rollback may not undo this"
    return ""


def _fix(case: Case) -> str:
    return "--permission auto" if case.access.permission == "ask" else _FULL


@lru_cache(maxsize=2)
def _rule_set(texts: tuple[str, ...]) -> RuleSet:
    return RuleSet(map(parse_rule, texts))
