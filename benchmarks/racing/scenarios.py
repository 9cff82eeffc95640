"""What each agent is asked to do."""

import argparse
import itertools
import json
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from racing.agents import Agent
from racing.bench import SAMPLE_END, Bench, Run
from racing.distance import HOST, distant, make_certificates
from racing.traffic import prefix_breaks, tool_traffic
from support.peers import PORT
from support.scripted_provider import Json, Reply, Request, Shell, Step


def shell_steps(count: int) -> list[Step]:
    return [Reply(calls=[Shell(f"echo step {n}; cat sample.txt")]) for n in range(count)]


def outputs_in(request: Request) -> int:
    return sum(SAMPLE_END in result for result in tool_traffic(request)[1].values())


def medians(rows: Sequence[Json]) -> Json:
    return {**{key: median(row[key] for row in rows) for key in rows[0]}, "runs": len(rows)}


class Race:
    """The scenarios for one agent. Each returns a flat mapping of figures."""

    def __init__(self, agent: Agent, root: Path, options: argparse.Namespace) -> None:
        self.agent, self.root, self.options = agent, root, options
        self.long_session: tuple[Bench, Request] | None = None

    def bench(self, *, warm: bool = True) -> Bench:
        """A new home; ``warm`` gets first-run setup and cold caches out of the way."""
        bench = Bench(self.agent, Path(tempfile.mkdtemp(dir=self.root)), self.options.timeout)
        if warm:
            bench.start("Warm up.", [bench.final()]).expect(1)
            bench.forget_session()
        return bench

    def repeat(self, measure: Callable[[], Json]) -> Json:
        """Medians over --runs, or over as many runs as begin within --budget."""
        deadline = time.monotonic() + self.options.budget
        rows = [measure()]
        while len(rows) < self.options.runs and time.monotonic() < deadline:
            rows.append(measure())
        return {**medians(rows), "samples": rows}

    def version(self) -> Json:
        bench = self.bench(warm=False)
        first = bench.run(["--version"])
        if first.code:
            return {"note": "no working --version"}
        figures = self.repeat(lambda: {"wall_ms": bench.run(["--version"]).wall_s * 1000})
        return {"version": first.output.strip().splitlines()[-1], **figures}

    def one_shot(self) -> Json:
        bench = self.bench()

        def once(**options: Any) -> Run:
            return bench.start("Say hello.", [bench.final()], **options).expect(1)

        def measure() -> Json:
            run = once()
            return {"first_request_ms": run.first_request_ms, "wall_ms": run.wall_s * 1000}

        figures = self.repeat(measure)
        run = once(sample_s=0.01)  # Sampling this fast would disturb the timed runs.
        request = run.turns[0]
        sizes = {"request_bytes": len(request.body), "tools": len(request.tools)}
        return {**figures, "rss_mb": run.rss_mb, **sizes, "protocol": request.protocol}

    def steps(self, count: int = 200, *, keep_bodies: bool = True) -> Json:
        bench = self.bench()
        before = bench.home_bytes()
        logged = sum(path.stat().st_size for path in bench.session_files())
        script = [*shell_steps(count), bench.final()]
        run = bench.start("Run the steps.", script, sample_s=0.1, keep_bodies=keep_bodies)
        turns = run.expect(count + 1).turns
        self.long_session = bench, turns[-1]
        gaps = [(new.arrived - old.finished) * 1000 for old, new in itertools.pairwise(turns)]
        figures = {
            "first20_ms": median(gaps[:20]),
            "last20_ms": median(gaps[-20:]),
            "wall_s": run.wall_s,
            "mock_s": sum(turn.started - turn.received for turn in turns),  # Part of wall_s.
            "cpu_s": run.cpu_s,
            "rss_mb": run.rss_mb,
            "session_kb": (sum(p.stat().st_size for p in bench.session_files()) - logged) / 1e3,
            "home_growth_kb": (bench.home_bytes() - before) / 1e3,
            "last_request_kb": len(turns[-1].body) / 1e3,
            "outputs_sent": outputs_in(turns[-1]),  # Proof that the commands really ran.
        }
        return {**figures, "prefix_breaks": prefix_breaks(turns)} if keep_bodies else figures

    def resume(self) -> Json:
        if self.agent.resume is None:
            return {"note": "cannot resume"}
        if self.long_session is None:
            self.steps()
        assert self.long_session
        bench, last = self.long_session
        turns = [last]

        def measure() -> Json:
            run = bench.resume("One more thing.").expect(1)
            turns.append(run.turns[0])
            return {"first_request_ms": run.first_request_ms, "outputs_sent": outputs_in(turns[-1])}

        return {**self.repeat(measure), "prefix_kept": not prefix_breaks(turns[:2])}

    def very_long(self) -> Json:
        figures = self.repeat(lambda: self.steps(1000, keep_bodies=False))
        if self.agent.resume is None or self.long_session is None:
            return figures
        long, fresh = self.long_session[0], self.bench()

        def measure() -> Json:  # By turns, so that both meet the same load.
            started = fresh.start("Say hello.", [fresh.final()]).expect(1)
            resumed = long.resume("One more thing.").expect(1)
            return {
                "cold_start_ms": started.first_request_ms,
                "resume_ms": resumed.first_request_ms,
            }

        return {**self.repeat(measure), **figures}

    def wide(self, count: int = 30) -> Json:
        bench = self.bench()
        for folder in (bench.repo / f"src/{n // 50}/{n % 50}" for n in range(2500)):
            folder.mkdir(parents=True)
            for n in range(20):
                (folder / f"{n}.py").write_text(f"NAME = '{folder.relative_to(bench.repo)}/{n}'\n")
        for args in (["add", "."], ["-c", "gc.auto=0", "commit", "-qm", "Grow"]):
            subprocess.run(["git", *args], cwd=bench.repo, env=bench.env, check=True)
        steps = [Reply(calls=[Shell(f"echo {n} >> main.py")]) for n in range(count)]
        run = bench.start("Run the steps.", [*steps, bench.final()]).expect(count + 1)
        gaps = [(new.arrived - old.finished) * 1000 for old, new in itertools.pairwise(run.turns)]
        figures = {
            "first_request_ms": run.first_request_ms,
            "first_step_ms": gaps[0],
            "step_ms": median(gaps),
            "slowest_later_step_ms": max(gaps[1:]),
            "wall_s": run.wall_s,
            "lines_written": len((bench.repo / "main.py").read_text().splitlines()) - 1,
        }
        short = [steps[0], bench.final()]
        if self.agent.resume:
            asked, answered = bench.run([*self.agent.resume, "Once more."], short).expect(2).turns
            figures["resumed_first_step_ms"] = (answered.arrived - asked.finished) * 1000
        return figures | {"next_short_run_s": bench.start("One step.", short).expect(2).wall_s}

    def deltas(self) -> Json:
        bench = self.bench()
        pieces = [f"w{n % 100} " if n % 16 else "end.\n" for n in range(49_999)] + ["LAST-DELTA"]

        def measure() -> Json:
            run = bench.start("Talk.", [bench.final(pieces)]).expect(1)
            mock_s = run.turns[0].started - run.turns[0].received  # Encoding the reply.
            return {
                "wall_s": run.wall_s - mock_s,
                "cpu_s": run.cpu_s,
                "streamed": int(run.turns[0].stream),
                "printed": int("LAST-DELTA" in run.output),
            }

        return self.repeat(measure)

    def far_away(self, count: int = 3, command_s: int = 10) -> Json:
        """Slow commands, with the model behind TLS and a long round trip."""
        root, port = Path(tempfile.mkdtemp(dir=self.root)), PORT + 1
        tls = make_certificates(root)
        agent = self.agent.at(f"https://{HOST}:{port}", root / "ca.pem")
        bench = Bench(agent, root, self.options.timeout)
        steps = [
            Reply(calls=[Shell(f"sleep {command_s}; cat sample.txt # {n}")]) for n in range(count)
        ]
        with distant(port, PORT, tls) as connections:
            starts = [
                bench.start("Say hello.", [bench.final()]).expect(1).first_request_ms
                for _ in range(4)
            ]
            connections.clear()
            run = bench.start("Run the steps.", [*steps, bench.final()]).expect(count + 1)
        gaps = [new.received - old.finished for old, new in itertools.pairwise(run.turns)]
        return {
            "first_request_ms": median(starts[1:]),  # The first run warms up.
            "step_ms": (median(gaps) - command_s) * 1000,
            "connections": len(connections),
            "outputs_sent": outputs_in(run.turns[-1]),
        }

    def crashes(self) -> Json:
        if self.agent.resume is None:
            return {"note": "cannot resume"}
        probes = {"tool": self.kill_in_tool, "stream": self.kill_in_stream, "torn": self.torn_log}
        found = {name: attempt(probe) for name, probe in probes.items()}
        return {f"{name}.{key}": value for name in found for key, value in found[name].items()}

    def kill_in_tool(self) -> Json:
        bench = self.bench(warm=False)
        marker = bench.repo / "ran.log"
        command = "echo ran >> ran.log; printf 'EARLY-%s\\n' OUTPUT; sleep 20"
        script = [Reply(text="SAID-BEFORE", calls=[Shell(command)])]
        killed = bench.start("FIRST-PROMPT", script, kill_when=lambda _: marker.exists())
        request = bench.resume("SECOND-PROMPT").expect(1).turns[0]
        calls, results = tool_traffic(request)
        return {
            "killed": killed.code == -signal.SIGKILL,
            "orphan_left": "sleep" in killed.survivors,
            "prompt_kept": b"FIRST-PROMPT" in request.content,
            "text_kept": b"SAID-BEFORE" in request.content,
            "call_kept": bool(calls),
            "output_kept": b"EARLY-OUTPUT" in request.content,
            "times_run": len(marker.read_text().split()),
            "calls_paired": sorted(calls) == sorted(results),
            "model_is_told": " ".join(results.values()),
        }

    def kill_in_stream(self) -> Json:
        bench = self.bench(warm=False)
        script = [Reply(text=["PARTIAL-TEXT\n"] * 100, cut_after=50, stall_s=60)]
        bench.start("FIRST-PROMPT", script, kill_when=lambda provider: bool(provider.turns))
        on_disk = any(b"PARTIAL-TEXT" in path.read_bytes() for path in bench.session_files())
        sent = bench.resume("SECOND-PROMPT").expect(1).turns[0].content
        return {
            "prompt_kept": b"FIRST-PROMPT" in sent,
            "partial_on_disk": on_disk,
            "partial_resent": b"PARTIAL-TEXT" in sent,
        }

    def torn_log(self) -> Json:
        bench = self.bench(warm=False)
        bench.start("FIRST-PROMPT", [*shell_steps(2), bench.final("FIRST-ANSWER")]).expect(3)
        logs = [path for path in bench.session_files() if path.suffix in (".json", ".jsonl")]
        if not logs:
            return {"note": "no text log"}
        log = ([path for path in logs if path.name.startswith("event")] or logs)[-1]
        data = log.read_bytes().rstrip(b"\n")
        log.write_bytes(data[: len(data) - len(data.rpartition(b"\n")[2]) // 2])
        second = bench.resume("SECOND-PROMPT", "SECOND-ANSWER").expect(1)
        third = bench.resume("THIRD-PROMPT").expect(1).turns[0]
        marks = ["FIRST-PROMPT", SAMPLE_END, "FIRST-ANSWER", "SECOND-PROMPT", "SECOND-ANSWER"]
        bad_lines = 0
        for line in log.read_bytes().splitlines():
            try:
                json.loads(line)
            except ValueError:
                bad_lines += 1
        return {
            "lost_at_resume": [m for m in marks[:4] if m.encode() not in second.turns[0].content],
            "lost_at_next_resume": [m for m in marks if m.encode() not in third.content],
            "bad_lines_left": bad_lines,
            "output": second.output[-300:],
        }


SCENARIOS: dict[str, Callable[[Race], Json]] = {
    "A": Race.version,
    "B": Race.one_shot,
    "C": lambda race: race.repeat(race.steps),
    "D": Race.resume,
    "L": Race.very_long,
    "W": Race.wide,
    "E": Race.deltas,
    "T": Race.far_away,
    "F": Race.crashes,
}


def attempt(measure: Callable[[], Json]) -> Json:
    try:
        return measure()
    except (RuntimeError, OSError) as error:
        return {"error": str(error)}
