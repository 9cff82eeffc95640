"""The import graph. import-linter checks the layers; these tests check single modules."""

import subprocess
import sys
from graphlib import TopologicalSorter

import grimp

from support.terminal import terminal


def test_no_modules_import_each_other_in_a_cycle():
    packages = (f"refold.{name}" for name in ("cli", "runtime", "sandbox", "events"))
    graph = grimp.build_graph(*packages, cache_dir=None)  # It has lazy and type-only imports too.
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}

    order = list(TopologicalSorter(imports).static_order())  # A CycleError names the modules.

    assert order.index("refold.runtime.loop.decide") < order.index("refold.runtime.api")


def test_decide_loads_without_the_rest_of_the_runtime():
    code = "import sys, refold.runtime.loop.decide; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    runtime = [name for name in loaded if name.startswith(("refold.runtime.", "refold.sandbox"))]
    assert all(name.startswith("refold.runtime.loop") for name in runtime)
    assert "refold.runtime.loop.decide" in runtime


def test_the_terminal_can_be_drawn_before_the_runtime_is_loaded(user):
    with terminal(user, env={"PYTHONPROFILEIMPORTTIME": "1"}, wait=False) as t:
        t.until(lambda: b" refold.runtime" in t.raw)

    assert b"refold.cli.terminal.inline_screen" in t.raw.partition(b" refold.runtime")[0]
