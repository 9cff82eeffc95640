"""Every package that the source or the tests import is declared in pyproject.toml."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from refold.sandbox.outline.languages import GRAMMARS

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OURS = {"refold", "support", *sys.stdlib_module_names}


def normalized(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def declared(*extras):
    optional = [each for extra in extras for each in PROJECT["optional-dependencies"][extra]]
    return set(map(normalized, PROJECT["dependencies"] + optional))


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom(level=0):
                yield node.module
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=name)],
            ):
                yield name


@pytest.fixture(scope="module")
def undeclared():
    installed = packages_distributions()

    def find(modules, allowed):
        tops = {module.partition(".")[0] for module in modules} - OURS
        return {t for t in tops if allowed.isdisjoint(map(normalized, installed.get(t, [t])))}

    return find


def test_the_source_imports_only_what_a_user_installs(undeclared):
    # Only these places may need an extra. The pytest plugin is loaded by pytest itself.
    exceptions = {
        "runtime/features/search/": declared("embeddings"),
        "runtime/evals/": declared("ray"),
        "cli/pytest_plugin.py": {"pytest"},
    }
    missing = {"grammars": undeclared([g.loader.partition(":")[0] for g in GRAMMARS], declared())}
    for package in ("cli", "events", "runtime", "sandbox"):
        for path in (ROOT / package).rglob("*.py"):
            name = path.relative_to(ROOT).as_posix()
            if "/examples/" not in name:  # These are the files of the example tasks.
                extra = (names for place, names in exceptions.items() if name.startswith(place))
                missing[name] = undeclared(imported_by(path), declared().union(*extra))

    assert {name: modules for name, modules in missing.items() if modules} == {}


def test_the_tests_import_only_what_a_developer_installs(undeclared):
    # No test imports tiny_model.py. It is a script that names the packages it needs.
    paths = [path for path in (ROOT / "tests").rglob("*.py") if path.name != "tiny_model.py"]
    modules = [name for path in paths for name in imported_by(path)]

    assert undeclared(modules, declared(*PROJECT["optional-dependencies"])) == set()
