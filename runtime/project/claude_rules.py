"""Translate Claude Code's `permissions` into refold's rules.

Where there is no exact equivalent, a deny or ask rule becomes wider and an allow rule narrower.
"""

import glob
import re
from pathlib import Path

from msgspec import Struct

from refold.events.errors import UsageError
from refold.runtime.config.config_files import SettingsFile, Unsupported
from refold.runtime.config.restrictions import Restrictions
from refold.runtime.config.settings import Rules
from refold.runtime.permissions.rules import parse_rule

_FORM = re.compile(r"([\w*.-]+)\s*(?:\((.*)\))?", re.DOTALL)
_BY_NAME = r"(Skill|SlashCommand)(?:\((.*)\))?|(?:Agent|Task)\((.+)\)"
_NEARLY_DENY = r"(?i)den\w{0,5}|deni\w*|disallow\w*"
_EDITS = ("edit", "write", "multiedit", "notebookedit")
# The tools that a rule can name. Settings are read before any tool is imported.
RULE_TOOLS = {
    "Bash": "exec_command",
    "Read": "read_file",
    "Grep": "search_files",
    "Glob": "list_files",
    "LS": "list_files",
    "WebFetch": "web_fetch",
    "WebSearch": "web_search",
    "TodoWrite": "update_plan",
    "Agent": "delegate",
    "Task": "delegate",
}


class ConvertedRules(Struct):
    rules: Rules
    restrictions: Restrictions
    warnings: list[str]
    skipped: list[str]


def translate(file: SettingsFile, permissions: object, base: Path) -> ConvertedRules:
    """Translate one file's permissions. A broken deny or ask rule raises UsageError.

    A path with one leading slash is relative to `base`.
    """
    table = file.convert(permissions, dict[str, object], "permissions")
    lists: dict[str, list[str]] = {name: [] for name in Rules.__struct_fields__}
    skipped = [key for key in table if key not in (*lists, "disableBypassPermissionsMode")]
    warnings: list[str] = []
    named: dict[str, list[str]] = {"skill": [], "agent": []}
    for name, rules in lists.items():
        try:
            texts = file.convert(table.get(name) or [], list[str], "permissions", name)
        except UsageError:
            if name != "allow":
                raise
            texts, skipped = [], [*skipped, name]
        for text in texts:
            if name != "allow" and (one := re.fullmatch(_BY_NAME, text.strip())):
                pattern = re.sub(r"\s*:?\s\*$|:\*$", "", (one[2] or one[3] or "*").strip())
                named["skill" if one[1] else "agent"].append(pattern.lower().lstrip("/"))
                continue
            try:
                found = rules_for(text, base, allow=name == "allow")
            except ValueError as error:
                if name == "allow":
                    skipped.append(f"allow {text[:60]}")
                    continue
                place = file.place_of("permissions", name, text)
                raise UsageError(f"{place}: {text[:200]!r} is not a valid rule. {error}") from None
            rules += found
            if name != "allow" and text.strip() and (caveat := _caveat(text, found)):
                warnings.append(Unsupported(f"{file.path}: {name} {text[:200]} {caveat}"))
    if misspelled := [key for key in skipped if re.fullmatch(_NEARLY_DENY, key)]:
        raise UsageError(f"{file.place_of(misspelled[0])}: permissions has allow, ask and deny")
    denied = lists["deny"] + lists["ask"]
    restrictions = Restrictions(
        hidden=tuple(rule[5:-1] for rule in denied if rule.startswith("read(")),
        skills=tuple(named["skill"]),
        roles=tuple(named["agent"]),
    )
    rest = {k: tuple(r for r in v if not r.startswith("read(")) for k, v in lists.items()}
    return ConvertedRules(
        Rules(**rest), restrictions, warnings, [f"permissions.{key}" for key in skipped]
    )


def rules_for(text: str, base: Path, *, allow: bool) -> list[str]:
    """Translate one rule, or raise ValueError. A resulting `read` rule may contain a pattern."""
    if not text.strip():
        return []
    if not (form := _FORM.fullmatch(text.strip())) or "\0" in text:
        raise ValueError("Write Tool or Tool(pattern), as in Bash(git push *) or Read(./.env)")
    tool, inside = form[1].lower(), (form[2] or "").strip()
    if tool == "bash" and inside not in ("", "*", ":*"):
        # A rule copied from a web page may have no-break spaces.
        inside = re.sub(r"[^\S\n]", " ", inside)
        return _for_command(re.sub(r"\s*:\*$", " *", inside), allow)
    if tool in _EDITS:
        return [f"edit({_path(inside or './**', base, allow)})"]
    if tool.startswith("mcp__") and not (allow and inside):
        whole_server = tool.count("__") == 1 and not tool.endswith("*")
        return [f"tool({form[1]}__*)" if whole_server else f"tool({form[1]})"]
    if allow:  # The other things that Claude Code asks about need no approval in refold.
        return ["run(*)"] if tool == "bash" else []
    if tool == "read":
        return [f"read({_path(inside or './**', base, allow)})"]
    ours = ["*"] if tool == "*" else [t for name, t in RULE_TOOLS.items() if name.lower() == tool]
    return [f"tool({name})" for name in ours]


def _for_command(pattern: str, allow: bool) -> list[str]:
    pattern = "*".join(map(glob.escape, pattern.split("*")))
    by_words = f"run({pattern})"
    try:
        parse_rule(by_words)
    except ValueError:
        if allow:
            raise
        return [f"text({pattern})"]
    # In Claude Code, a * also matches across words.
    crosses = not allow and "*" in pattern.removesuffix(" *")
    return [by_words, f"text({pattern})"] if crosses else [by_words]


def _path(pattern: str, base: Path, allow: bool) -> str:
    """Translate a path pattern. Claude Code uses gitignore's syntax, with // for the root."""
    if pattern.startswith("//"):
        return pattern[1:]
    if pattern.startswith("/"):
        return f"{glob.escape(str(base))}{pattern}"
    # A denial of one folder's contents applies to a folder of that name at any depth.
    name = (pattern if allow else pattern.removesuffix("/**")).rstrip("/")
    return pattern if "/" in name or name in ("~", ".", "..") else f"**/{pattern}"


def _caveat(text: str, found: list[str]) -> str:
    if not found:
        return "has no effect: refold has no such tool"
    is_wider = found[0].startswith("tool(") and re.search(r"\((?!:?\*?\))", text)
    return "holds for every call of that tool" if is_wider else ""
