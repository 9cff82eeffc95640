"""The `usage` subcommand, which reports what all sessions have cost."""

from datetime import date, datetime
from typing import Any

import click

from refold.cli.arguments import home, json_option, workspace
from refold.cli.output import say, say_json, tell, waiting
from refold.cli.present import formatting
from refold.cli.tables import aligned
from refold.events.errors import UsageError
from refold.events.files import encode_path
from refold.events.state import Spent
from refold.events.views import usage as ledger

_DAY = click.DateTime(["%Y-%m-%d"])


@click.command()
@click.option("--by", type=click.Choice(list(ledger.GROUPINGS)), help="Only this table.")
@click.option("--since", type=_DAY, metavar="YYYY-MM-DD", help="From this day on.")
@click.option("--until", type=_DAY, metavar="YYYY-MM-DD", help="Up to and including this day.")
@click.option("--here", is_flag=True, help="Only this folder's requests.")
@json_option
def usage(
    by: str | None, since: datetime | None, until: datetime | None, here: bool, as_json: bool
) -> None:
    """Show tokens and cost by day, project and model.

    Each billed request counts once, also when a fork or an import holds a copy of it.
    """
    first = since.date() if since else date.min
    last = until.date() if until else date.max
    if first > last:
        raise UsageError("--since is later than --until")
    folder = encode_path(workspace())
    with waiting("Reading the logs"):
        logs = sorted(home().sessions.glob("*.jsonl"))
        bills = [
            bill
            for bill in (*ledger.billed(logs), *ledger.outside_sessions(home().folder))
            if first <= bill.day <= last and (bill.workspace == folder or not here)
        ]
        tables = {
            name: ledger.totals_by(name, bills) for name in ([by] if by else ledger.GROUPINGS)
        }
        total = ledger.total(bills)
    if as_json:
        rows = {
            f"by_{name}": [{name: label, **_figures(spent)} for label, spent in table.items()]
            for name, table in tables.items()
        }
        say_json({"total": _figures(total), **rows})
    elif bills:
        say("\n".join(_table_lines(tables, total)))
    else:
        tell("No requests match." if since or until or here else "No requests yet.")


def _table_lines(tables: dict[str, dict[str, Spent]], total: Spent) -> list[str]:
    rows: list[tuple[str, ...]] = []
    for name, table in tables.items():
        rows.append((name, "requests", "tokens in", "cached", "tokens out", "cost"))
        rows += [_row(formatting.name(label), spent) for label, spent in table.items()]
        rows.append(("",) * 6)
    rows.append(_row("total", total))
    return aligned(rows, "<>>>><")


def _row(label: str, spent: Spent) -> tuple[str, ...]:
    tokens = spent.usage
    counts = f"{spent.steps:,}", f"{tokens.input:,}", f"{ledger.hit_rate(tokens) or 0:.0%}"
    return label, *counts, f"{tokens.output:,}", formatting.cost(spent)


def _figures(spent: Spent) -> dict[str, Any]:
    return {
        "requests": spent.steps,
        "usage": spent.usage,
        "cost": spent.known_cost,
        "priced_cost": spent.cost,
        "unpriced_requests": spent.unpriced,
    }
