"""One run of one agent, and what was measured of it."""

import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from racing.agents import Agent, base_env
from racing.processes import children_cpu_s, descendants, end_descendants, proc, tree_rss_mb
from support.peers import PORT
from support.scripted_provider import Reply, Request, ScriptedProvider, Step

SAMPLE_END = "END-OF-SAMPLE"
SAMPLE = "".join(f"{n:02} {'the quick brown fox ' * 4:.76}\n" for n in range(51)) + SAMPLE_END


@dataclass
class Run:
    spawned: float
    wall_s: float
    cpu_s: float
    rss_mb: float
    code: int
    output: str
    turns: list[Request]
    survivors: list[str]  # Programs still running a second after a kill -9.

    @property
    def first_request_ms(self) -> float:
        return (self.turns[0].arrived - self.spawned) * 1000

    def expect(self, turns: int) -> Self:
        if self.code or len(self.turns) != turns:
            seen = f"exit {self.code} after {len(self.turns)}/{turns} requests"
            raise RuntimeError(f"{seen} in {self.wall_s:.0f} s: {self.output[-400:]!r}")
        return self


class Bench:
    """One agent with a throw-away home and a small git repository."""

    def __init__(self, agent: Agent, root: Path, timeout_s: float) -> None:
        self.agent, self.root, self.timeout_s = agent, root, timeout_s
        self.home, self.repo = root / "home", root / "repo"
        (root / "tmp").mkdir()
        private = dict.fromkeys(("TMPDIR", "TMUX_TMPDIR", "CLAUDE_CODE_TMPDIR"), str(root / "tmp"))
        self.env = {**base_env(self.home), **private, "PWD": str(self.repo), **agent.env}
        files = {self.home / name: text for name, text in agent.files.items()}
        files[self.home / ".gitconfig"] = "[user]\nname = Race\nemail = race@example.invalid\n"
        files[self.repo / "sample.txt"] = SAMPLE + "\n"
        files[self.repo / "main.py"] = 'print("hello")\n'
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        for args in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Start"]):
            subprocess.run(["git", *args], cwd=self.repo, env=self.env, check=True)

    def final(self, text: str | Sequence[str] = "Done.") -> Reply:
        return Reply(text=text, calls=[self.agent.finish] if self.agent.finish else [])

    def session_files(self) -> list[Path]:
        return sorted(self.home.glob(self.agent.sessions), key=lambda path: path.stat().st_mtime)

    def home_bytes(self) -> int:
        return sum(path.lstat().st_size for path in self.home.rglob("*") if not path.is_dir())

    def forget_session(self) -> None:
        """An agent that starts and resumes alike would continue its previous session."""
        if self.agent.resume == self.agent.start:
            shutil.rmtree(self.home / self.agent.sessions.partition("*")[0], ignore_errors=True)

    def start(self, prompt: str, script: Sequence[Step], **options: Any) -> Run:
        self.forget_session()
        return self.run([*self.agent.start, prompt], script, **options)

    def resume(self, prompt: str, answer: str = "Done.") -> Run:
        return self.run([*(self.agent.resume or ()), prompt], [self.final(answer)])

    def run(
        self,
        args: Sequence[str],
        script: Sequence[Step] = (),
        *,
        sample_s: float | None = None,
        kill_when: Callable[[ScriptedProvider], bool] | None = None,
        keep_bodies: bool = True,
    ) -> Run:
        """Run once. Memory is sampled every ``sample_s`` seconds, if that is given."""
        ended = threading.Event()
        peak = 0.0

        def watch() -> None:
            nonlocal peak
            while not ended.wait(sample_s or 0.25):
                if sample_s:
                    peak = max(peak, tree_rss_mb())
                late = time.perf_counter() - spawned > self.timeout_s
                if late or (kill_when and kill_when(provider)):
                    if not ended.wait(0 if late else 1.5):  # Let lazy writers flush first.
                        os.killpg(child.pid, signal.SIGKILL)
                    return

        log = self.root / "output.log"
        provider = ScriptedProvider(script, port=PORT, keep_bodies=keep_bodies)
        with provider, log.open("wb") as sink:
            cpu, spawned = children_cpu_s(), time.perf_counter()
            child = subprocess.Popen(
                [*self.agent.program, *args],
                cwd=self.repo,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                start_new_session=True,
            )
            watcher = threading.Thread(target=watch, daemon=True)
            watcher.start()
            try:
                code = child.wait()
                wall = time.perf_counter() - spawned
                survivors = []
                if kill_when:
                    time.sleep(1)
                    alive = [pid for pid in descendants(os.getpid()) if proc(pid, "cmdline")]
                    survivors = [proc(pid, "comm").strip() for pid in alive]
            finally:
                ended.set()
                watcher.join()
                end_descendants()
        output = log.read_text(errors="replace")
        cpu = children_cpu_s() - cpu
        return Run(spawned, wall, cpu, peak, code, output, provider.turns, survivors)
