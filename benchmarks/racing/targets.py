"""What refold must reach, as ratios within one race."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from support.scripted_provider import Json

# What is measured, refold's figure, the figure that it is held against, and the highest ratio.
TARGETS = (
    ("Step at 200 steps", "C last20_ms", "codex C last20_ms", 0.1),
    ("Step at 200 steps", "C last20_ms", "pi C last20_ms", 1),
    ("Step at 1,000 steps", "L last20_ms", "pi L last20_ms", 0.4),
    ("Step at 1,000 steps", "L last20_ms", "refold L first20_ms", 1.5),
    ("Step among 50,000 files", "W step_ms", "codex W step_ms", 0.5),
    ("First step among 50,000 files", "W first_step_ms", "codex W first_step_ms", 1),
    ("Start to first request", "B first_request_ms", "codex B first_request_ms", 0.6),
    ("Resume 200 steps", "D first_request_ms", "codex D first_request_ms", 0.8),
    ("Resume 1,000 steps", "L resume_ms", "codex L resume_ms", 0.5),
    ("50,000 deltas", "E wall_s", "codex E wall_s", 1),
    ("Step on a slow network", "T step_ms", "codex T step_ms", 1),
    ("Step on a slow network", "T step_ms", "pi T step_ms", 1),
    ("Peak memory", "C rss_mb", "codex C rss_mb", 0.3),
    ("Peak memory at 1,000 steps", "L rss_mb", "refold B rss_mb", 2.5),
    ("Written, log and blobs", "C home_growth_kb", "codex C session_kb", 0.55),
    ("First request", "B request_bytes", "codex B request_bytes", 0.25),
)


def verdicts(results: Mapping[str, Json]) -> Iterator[list[str]]:
    """A row for each target that this race measured."""

    def figure(name: str) -> float:
        agent, scenario, key = name.split()
        return results[agent][scenario][key]

    for what, ours, theirs, most in TARGETS:
        with suppress(KeyError):
            ratio = figure(f"refold {ours}") / figure(theirs)
            verdict = "met" if ratio <= most else "MISSED"
            yield [what, f"{ratio:.3f}x", theirs, f"at most {most}x", verdict]
