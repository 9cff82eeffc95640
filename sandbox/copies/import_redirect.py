"""Make Python import the project's code from a copy, not from the original.

An environment that refold does not know about, such as conda's or Poetry's, may hold an editable
install of the project. A command's `sitecustomize` calls this module, so it must not import refold
and must run on any Python 3.
"""

import os
import sys
from importlib.machinery import PathFinder


def redirect(source: str, copy: str, sitecustomize: str) -> None:
    """Redirect imports, and run the `sitecustomize` that the one with this path hides."""
    _move_paths(source, copy)
    _run_shadowed_sitecustomize(os.path.dirname(sitecustomize))
    _move_paths(source, copy)  # If `source` is itself a copy, that has just redirected to it.


def _move_paths(source: str, copy: str) -> None:
    """Replace `source` with `copy` in `sys.path` and in the finders of editable installs."""

    def moved(value: object) -> object:
        if isinstance(value, list):
            value[:] = map(moved, value)
        elif isinstance(value, dict):
            value.update({key: moved(each) for key, each in value.items()})
        elif isinstance(value, str) and _is_inside(value, source):
            is_installed = "-packages" in value[len(source) :] or any(
                _is_inside(prefix, source) and _is_inside(value, prefix)
                for prefix in (sys.prefix, sys.base_prefix)
            )
            return value if is_installed else copy + value[len(source) :]
        return value

    sys.path += [path for path in _pth_entries_inside(source) if path not in sys.path]
    moved(sys.path)
    # An editable install's finder keeps a table of paths, in its module or as an attribute.
    holders = [*sys.modules.items(), *((each.__module__, each) for each in sys.meta_path)]
    for module, holder in holders:
        for name, table in vars(holder).items() if "editable" in module else ():
            if not name.startswith("__"):
                moved(table)


def _pth_entries_inside(source: str) -> "list[str]":
    """Return the .pth entries inside `source`. Python skips those that the sandbox hides."""
    listed: list[str] = []
    for site in sys.path:
        for name in os.listdir(site) if site.endswith("-packages") and os.path.isdir(site) else ():
            if name.endswith(".pth") and os.access(os.path.join(site, name), os.R_OK):
                with open(os.path.join(site, name), "rb") as file:
                    listed += map(os.fsdecode, file.read().splitlines())
    return [path for path in listed if _is_inside(path, source)]


def _is_inside(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder + "/")


def _run_shadowed_sitecustomize(here: str) -> None:
    paths = list(dict.fromkeys(sys.path))
    later = paths[paths.index(here) + 1 :] if here in paths else []
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
