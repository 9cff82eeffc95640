import glob
from pathlib import Path

import pytest

from refold.runtime.permissions.rules import RuleSet, parse_rule
from refold.sandbox.copies.path_mapper import PathMapper

COPY = "/tmp/refold-tree-0123456789ab/files/app"
MAPPER = PathMapper(Path("/app"), Path(COPY))


@pytest.mark.parametrize(
    "text", ["@", "cd @ && ls", "@/x.py", "cc -I@/include", "'@'", "See @.", "修改@里的", "A=@:@/b"]
)
def test_whole_paths_are_mapped_in_both_directions(text):
    in_project, in_copy = text.replace("@", "/app"), text.replace("@", COPY)

    assert MAPPER.to_copy(in_project) == in_copy
    assert MAPPER.to_project(in_copy) == in_project


@pytest.mark.parametrize("text", ["src/app", "/apple", "/app-2", "/app.bak", "~/app", "${X}/app"])
def test_parts_of_other_paths_are_not_mapped(text):
    assert MAPPER.to_copy(text) == text


@pytest.mark.parametrize("suffix", [" copy", "副本"])
def test_a_sibling_whose_name_begins_with_the_projects_is_not_mapped(tmp_path, suffix):
    (tmp_path / f"app{suffix}").mkdir()
    text = f"{tmp_path}/app{suffix}/src\n"

    assert PathMapper(tmp_path / "app", Path(COPY)).to_copy(text) == text


def test_escaped_spaces_stay_escaped():
    mapper = PathMapper(Path("/my app"), Path("/copy/my app"))

    assert mapper.to_copy(r"cd /my\ app; cd '/my app'") == r"cd /copy/my\ app; cd '/copy/my app'"


def test_paths_of_an_earlier_build_of_the_copy_lead_to_the_project():
    assert MAPPER.to_project(r"\n/tmp/refold-tree-ba9876543210/files/app/x") == r"\n/app/x"


@pytest.mark.parametrize("name", ["app", "[id]", "my app", "a*b"])
def test_a_mapped_rule_matches_the_same_path_in_the_copy(name):
    project, copy = Path("/work", name), Path("/tmp[1]", name)
    mapper = PathMapper(project, copy)
    edit = parse_rule(f"edit({glob.escape(str(project))}/src)")

    mapped = RuleSet([parse_rule(mapper.rule_to_copy(edit.text))])

    assert mapped.for_path(copy / "src/a.py", copy)
    assert not mapped.for_path(project / "src/a.py", copy)
