"""The modes, models, efforts and commands that an editor offers the user."""

from collections.abc import Iterable
from typing import Any, get_args

from acp import schema

from refold.cli.actions.table import ACTIONS
from refold.cli.editor.wire import Json, as_json
from refold.events.errors import UsageError
from refold.events.values import Effort
from refold.runtime import AccessChoice, ModelChoice, Session
from refold.runtime.providers import catalog

_MODES = {
    "plan": "Changes nothing, and ends with a plan for you to accept",
    "ask": "Asks before each command and patch",
    "auto": "Asks only for what undo could not take back",
    "full": "Never asks",
}


def commands(session: Session) -> list[schema.AvailableCommand]:
    skills = session.instructions.skills.values()
    offered = {skill.name: (skill.description, skill.takes) for skill in skills if skill.for_user}
    offered |= {name: (action.summary, action.usage) for name, action in ACTIONS.items()}
    return [
        schema.AvailableCommand.model_validate(
            {"name": name, "description": description, "input": {"hint": hint}}
        )
        for name, (description, hint) in offered.items()
    ]


def modes_and_options(session: Session) -> Json:
    """Return the mode in both forms: newer clients read `configOptions`, and older ones `modes`."""
    modes = schema.SessionModeState(
        current_mode_id=session.access.permission,
        available_modes=[
            schema.SessionMode(id=mode, name=mode, description=about)
            for mode, about in _MODES.items()
        ],
    )
    return {"modes": as_json(modes), "configOptions": [*map(as_json, options(session))]}


def options(session: Session) -> list[schema.SessionConfigOptionSelect]:
    model = session.models.model
    return [
        _select("mode", "mode", session.access.permission, _MODES),
        _select("model", "model", model.name, _usable_models(session)),
        _select("effort", "thought_level", model.effort, get_args(Effort)),
    ]


def choose(session: Session, option: str, value: Any) -> None:
    if option == "model":  # Any id works, listed or not.
        session.switch(ModelChoice(model=value))
        return
    allowed = {"mode": tuple(_MODES), "effort": get_args(Effort)}.get(option)
    if allowed is None:
        raise UsageError(f"there is no option {option[:60]!r}. Use mode, model or effort")
    if value not in allowed:
        raise UsageError(f"there is no {option} {value[:60]!r}. Use one of: {', '.join(allowed)}")
    if option == "effort":
        session.switch(ModelChoice(effort=value))
        return
    session.set_access(AccessChoice(permission=value))


def _select(
    name: str, category: str, current: str, values: Iterable[str]
) -> schema.SessionConfigOptionSelect:
    offered = [
        schema.SessionConfigSelectOption(value=value, name=value, description=_MODES.get(value))
        for value in dict.fromkeys([*values, current])
    ]
    return schema.SessionConfigOptionSelect(
        id=name, name=name.title(), category=category, current_value=current, options=offered
    )


def _usable_models(session: Session) -> list[str]:
    own = session.settings.values.providers
    return [
        f"{name}/{model}"
        for name, row in catalog.providers(session.settings).items()
        if (session.project.keys.has(name) if row.needs_key else name in own)
        for model in row.models
    ]
