"""Turns a policy into a container, in which `docker exec` or `podman exec` runs each command.

It has been tried on Podman, and never on a Docker engine. The container ends when its input does,
so it dies with refold.
"""

import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from uuid import uuid4

from msgspec.structs import replace

from refold.sandbox.exec.environment import UNATTENDED, encoded
from refold.sandbox.exec.policy import (
    CommandSpec,
    LaunchSpec,
    Policy,
    Unusable,
    innermost,
    pinned,
    trusted_program,
)

INFO_LIMIT_S = 30
HOLD = "echo ready; exec cat > /dev/null"
BEST_SHELL = 'exec "$(command -v bash || echo sh)" "$@"'
# Ending `docker exec` does not end what it started, so a job's processes are found by a variable
# that they inherit.
STOP = """\
signal() {
  found=$(grep -l "$0" /proc/[0-9]*/environ | cut -d/ -f3)
  [ "$found" ] && kill -s "$1" $found
}
signal TERM; [ "$found" ] && sleep 0.3; signal KILL"""


class Container(LaunchSpec, frozen=True, kw_only=True):
    program: str
    name: str
    hosts_own: dict[bytes, bytes]  # Variables such as PATH, which would be wrong in the image.

    def confine(self, command: CommandSpec) -> tuple[CommandSpec, CommandSpec]:
        mark = f"REFOLD_JOB={uuid4().hex}"
        options = ["--workdir", str(command.workdir), "--env", mark]
        if command.stdin or command.tty:
            options.append("--interactive")
        if command.tty:
            options.append("--tty")
        for name, value in command.environment.items():
            if self.hosts_own.get(name) != value and name != b"PATH":
                # docker takes the value from its own environment.
                options += ["--env", os.fsdecode(name)]
        shell = self._exec(*options, self.name, "sh", "-c", BEST_SHELL, "sh")
        stop = self._exec(self.name, "sh", "-c", STOP, mark)
        return (
            replace(command, arguments=[*shell, *command.arguments[1:]], workdir=Path("/")),
            CommandSpec(arguments=stop, workdir=Path("/"), environment=command.environment),
        )

    def _exec(self, *arguments: str) -> list[bytes]:
        return list(map(os.fsencode, (self.program, "exec", *arguments)))


def launch(policy: Policy, environment: Mapping[str, str], engine: str = "docker") -> LaunchSpec:
    if not policy.image:
        raise Unusable("no sandbox_image is set")
    if policy.proxy_port:
        raise Unusable("cannot keep commands to the allowed hosts; use bubblewrap, or --network")
    program = trusted_program(engine, policy.work_folders, environment)
    about = _describe(program, tuple(environment.items()))
    is_podman = engine == "podman" or '"buildahVersion"' in about  # It can be installed as docker.
    # Without root, the engine makes the user root in the container, and other ids own nothing.
    is_rootless = re.search(r'name=rootless|"rootless": ?true', about)
    user = "0:0" if is_rootless else f"{os.getuid()}:{os.getgid()}"
    name = f"refold-{uuid4().hex[:12]}"
    temp = policy.temp_mount
    offline = f"container:{policy.loopback}" if policy.loopback else "none"
    keepalive = [
        program,
        "run",
        "--rm",
        "--interactive",
        "--init",
        "--pull",
        "never",
        "--name",
        name,
    ]
    keepalive += ["--network", "host" if policy.network else offline]
    keepalive += ["--cap-drop", "ALL", "--security-opt", "no-new-privileges"]
    keepalive += ["--user", user, "--env", f"HOME={temp}"]
    if os.getuid() == 0:
        keepalive += ["--cap-add", "DAC_OVERRIDE"]
    if is_podman:
        keepalive += ["--security-opt", "label=disable", "--http-proxy=false"]
    for fields in _mounts(policy, temp, is_podman):
        keepalive += [
            "--mount",
            ",".join('"{}"'.format(each.replace('"', '""')) for each in fields),
        ]
    keepalive += ["--entrypoint", "sh", "--", policy.image, "-c", HOLD]
    wanted = ("GIT_AUTHOR_", "GIT_COMMITTER_", "GIT_CONFIG_", "TMP", "TEMP", "TERM", *UNATTENDED)
    return Container(
        temp=temp,
        network=policy.network,
        keepalive=tuple(keepalive),
        loopback=None if policy.network else policy.loopback or name,
        program=program,
        name=name,
        hosts_own=encoded({k: v for k, v in environment.items() if not k.startswith(wanted)}),
    )


@lru_cache(maxsize=2)
def _describe(program: str, environment: tuple[tuple[str, str], ...]) -> str:
    """Return what the engine says of itself. If it cannot answer, starting it will say why."""
    arguments = [program, "info", "--format", "{{json .}}"]
    try:
        ran = subprocess.run(
            arguments, env=dict(environment), input=b"", capture_output=True, timeout=INFO_LIMIT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unusable(f"does not start ({error})") from error
    return ran.stdout.decode(errors="replace")


def _mounts(policy: Policy, temp: Path, is_podman: bool) -> Iterator[list[str]]:
    """Yield each mount as the fields of a CSV row. The container sees nothing else of the host."""

    def bind(source: Path | str, *options: str) -> list[str]:
        return ["type=bind", f"source={source}", *options]

    mounts = {policy.workspace: bind(policy.workspace, "readonly")}
    mounts |= {path: bind(path) for path in (*policy.writable, *policy.caches, *pinned(policy))}
    mounts |= {path: bind(path, "readonly") for path in policy.read_only}
    shown = list(mounts)
    for path, stand_in in policy.file_overrides:
        if innermost(path, shown):
            mounts[path] = bind(stand_in, "readonly")
    for path in policy.hidden:
        if os.path.exists(path) and innermost(path, shown):
            # Podman would fill a new tmpfs with the files that it is meant to hide.
            empty = ["type=tmpfs", *(("ro", "notmpcopyup") if is_podman else ("readonly",))]
            mounts[path] = empty if path.is_dir() else bind(os.devnull, "readonly")
    mounts[temp] = bind(policy.temp)
    for path in sorted(mounts):
        yield [*mounts[path], f"target={path}"]
