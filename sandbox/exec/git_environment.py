"""Adjusts one command's environment so that git works within the sandbox's limits."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from refold.sandbox.exec.environment import git_settings
from refold.sandbox.exec.git_access import GitAccess
from refold.sandbox.exec.policy import LaunchSpec, Policy, innermost
from refold.sandbox.exec.state_dir import SandboxStateDir

# git puts its own folder first on a hook's PATH, so it gets a copy that has the wrapper in it.
_WRAPPER = """\
#!/bin/sh
programs={programs}
[ -e "$programs/git" ] || {{
  mkdir -p "$programs" && ln -sf "$({git} --exec-path)"/* "$programs" && ln -sf "$0" "$programs/git"
}} && export GIT_EXEC_PATH="$programs"
for word do
  case $word in am|bisect|checkout|cherry-pick|merge|pull|rebase|reset|restore|revert|rm|stash|\\
switch|worktree)
    {precheck} {git} "$@"
    [ $? != 3 ] || exit 128
    break
  esac
done
exec {git} "$@"
"""


def git_variables(
    command: str,
    git: GitAccess,
    policy: Policy,
    launch: LaunchSpec,
    environment: Mapping[str, str],
    state_dir: SandboxStateDir,
) -> dict[str, str]:
    """Return the variables to add."""
    if git.summary == "read-only" and (
        with_lfs := [f for f in git.folders if (f / "lfs").exists()]
    ):
        return _lfs_variables(with_lfs, launch.temp, environment, state_dir)
    if not git.plain or git.backend == "none":
        return {}
    protected = [
        path
        for path in policy.protected
        if innermost(path, policy.writable)
        and path.name != ".git"
        and not innermost(path, git.folders)
    ]
    is_whole = all(innermost(top, policy.writable) for top in git.tops)
    program = shutil.which("git", path=environment.get("PATH"))
    if not program or (is_whole and not protected and "worktree" not in command):
        return {}
    writable = (*policy.writable, policy.temp, launch.temp)
    limits = {"writable": list(map(str, writable)), "protected": list(map(str, protected))}
    limits_file = state_dir.add_tool("limits.json", json.dumps(limits))
    precheck = [
        *(os.path.realpath(sys.executable), "-I", "-S"),
        state_dir.add_tool("precheck.py", Path(__file__).with_name("git_precheck.py").read_text()),
        limits_file,
    ]
    script = _WRAPPER.format(
        precheck=shlex.join(map(str, precheck)),
        git=shlex.quote(program),
        programs=shlex.quote(f"{launch.temp}/.git-{limits_file.parent.name}"),
    )
    return {
        "PATH": f"{state_dir.add_tool('git', script).parent}:{environment.get('PATH', os.defpath)}"
    }


def _lfs_variables(
    git_folders: list[Path], temp: Path, environment: Mapping[str, str], state_dir: SandboxStateDir
) -> dict[str, str]:
    """Let Git LFS write to the temporary folder, since it stores a file even to compare it.

    This applies only to the read-only repositories, where no commit can refer to what is stored.
    """
    file = state_dir.add_tool(
        "lfs", f"[lfs]\nstorage = {json.dumps(f'{temp}/.lfs', ensure_ascii=False)}\n"
    )
    patterns = (re.sub(r"[][*?\\]", r"\\\g<0>", str(each)) for each in git_folders)
    settings = {f"includeIf.gitdir:{p}{end}.path": str(file) for p in patterns for end in ("", "/")}
    return git_settings(environment, settings)
