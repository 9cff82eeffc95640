"""Apply a role from `.claude/agents` to a subagent: its model, tools, rules and hooks."""

from typing import cast

from msgspec.structs import replace

from refold.events.errors import RefoldError, UsageError
from refold.events.values import Effort, ToolCall
from refold.runtime.permissions.judge import Verdict
from refold.runtime.permissions.rules import RuleSet, parse_rule
from refold.runtime.project.claude_rules import rules_for
from refold.runtime.project.project import Project
from refold.runtime.project.roles import CustomRole
from refold.runtime.providers import catalog, model_data
from refold.runtime.providers.catalog import ModelChoice
from refold.runtime.providers.definitions import Provider
from refold.runtime.session.session import Session
from refold.runtime.tools.tool import Tool
from refold.sandbox.shell.analysis import read_script

_EFFORTS = {"low": "low", "medium": "high", "high": "high", "xhigh": "max", "max": "max"}
_CLAUDE_SIZES = ("haiku", "sonnet", "opus", "fable")
_NAMES = {"apply_patch": ("Edit", "Write", "MultiEdit"), "write_stdin": ("Bash",)}
_NAMES |= {"read_image": ("Read",)}


def model_choice(role: CustomRole, usual: ModelChoice, owner: Session) -> ModelChoice:
    """Return the role's model and effort. Raise UsageError if its model cannot be used."""
    choice = replace(usual, effort=cast(Effort | None, _EFFORTS.get(role.effort, usual.effort)))
    current, name = owner.models.provider, role.model.partition("[")[0].strip()
    if name.lower() in ("", "inherit"):
        return choice
    if "/" not in name and name not in catalog.providers(owner.settings):
        own = model_of(current, name)
        return replace(choice, model=f"{current.name}/{own}") if own else choice
    provider = catalog.provider_named(name.partition("/")[0], owner.settings)
    if provider.name == current.name:
        return replace(choice, model=name)
    if not role.trusted:
        raise UsageError("a project that is not trusted cannot choose another provider")
    owner.project.keys.for_provider(provider.name)
    return ModelChoice(model=name, effort=choice.effort)


def model_of(provider: Provider, name: str) -> str | None:
    """Return the provider's model of this name or size, or None if it does not have Claude."""
    if name in provider.models or model_data.find(provider.catalogue, name):
        return name
    if size := next((each for each in _CLAUDE_SIZES if each in name.lower()), None):
        return next((each for each in provider.models if size in each), None)
    raise UsageError(f"{name[:60]!r} is not a known model. Write it as PROVIDER/MODEL")


def project_for(role: CustomRole, project: Project) -> Project:
    """Return the project with the role's own deny rules and hooks added."""
    denied = [
        rule
        for text in role.denied_tools
        if "(" in text
        for rule in _rules(role, text, project, allow=False)
    ]
    layers, values = project.layers, project.settings.values
    hidden = tuple(rule[5:-1] for rule in denied if rule.startswith("read("))
    rest = tuple(rule for rule in denied if not rule.startswith("read("))
    rules = replace(values.rules, deny=values.rules.deny + rest)
    values = replace(values, rules=rules, hidden=values.hidden + hidden)
    hooks = () if values.hooks == "off" else layers.hooks + role.hooks
    layers = replace(layers, settings=replace(project.settings, values=values), hooks=hooks)
    return replace(project, layers=layers)


def offers(role: CustomRole, tool: Tool) -> bool:
    if tool.name == "apply_patch" and not role.writes:
        return False
    names = (tool.name, *tool.claude_names, *_NAMES.get(tool.name, ()))
    return tool.name == "recall" or role.has_tool(*names)


def verdict(role: CustomRole, call: ToolCall, project: Project) -> Verdict:
    """Deny a command if the role lists only some, as in `Bash(git diff *)`, and not this one."""
    listed = [text for text in role.tools or () if text.lower().startswith("bash")]
    if call.command is None or not listed or not all("(" in text for text in listed):
        return Verdict()
    texts = (rule for text in listed for rule in _rules(role, text, project, allow=True))
    allowed, script = RuleSet(map(parse_rule, texts)), read_script(call.command)
    parts = (part for part in script.parts if not part.is_redirection)
    if script.clear and all(allowed.covering("run", part) for part in parts):
        return Verdict()
    return Verdict("deny", "rule", f"role {role.name}", f"your role has only {', '.join(listed)}")


def _rules(role: CustomRole, text: str, project: Project, *, allow: bool) -> list[str]:
    try:
        return rules_for(text, project.root, allow=allow)
    except ValueError as error:
        raise RefoldError(f"{role.path}: {text[:200]!r} is not a valid rule. {error}") from None
