"""The arguments of the `delegate` tool."""

from typing import Annotated, get_args

from msgspec import Meta, Struct, field

from refold.events.values import Role
from refold.runtime.tools.schema import UNLISTED

Ids = tuple[str | int, ...] | str | int | None


class GivenTask(Struct, forbid_unknown_fields=True):
    """A task as the model wrote it. Unknown fields are refused, since they may be instructions."""

    role: Annotated[str, Meta(extra_json_schema={"enum": list(get_args(Role))})]
    task: str
    id: str | int | None = None
    after: Ids = None
    # Other agents' names for `after`.
    dependencies: Annotated[Ids, UNLISTED] = None
    depends_on: Annotated[Ids, UNLISTED] = None


class DelegateArguments(Struct):
    tasks: list[GivenTask] = field(default_factory=list)
    review: bool | None = None
    resume: bool | None = None
