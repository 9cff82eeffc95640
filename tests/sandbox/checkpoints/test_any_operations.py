"""Random file operations, checked against a walk of the folder that shares no code with ours."""

import tempfile
from contextlib import closing
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from refold.sandbox.files.transaction import write_changes
from support.workspaces import TrackedFolder, perform, walk

watching = st.sampled_from([{}, {"file_watches": 0}, {"watches": 2}, {"watches": 0}])


def batches(names, verbs):
    paths = st.lists(st.sampled_from(names), min_size=1, max_size=3).map("/".join)
    operation = st.tuples(st.sampled_from(verbs.split()), paths, paths)
    return st.lists(st.lists(operation, min_size=1, max_size=5), min_size=2, max_size=8)


@settings(max_examples=120)
@given(
    batches(["a", "b", "\udcff"], "write write mkdir symlink remove move chmod hardlink resume"),
    watching,
)
def test_a_look_agrees_with_a_full_scan(batches, limits):
    with tempfile.TemporaryDirectory() as root, closing(TrackedFolder(Path(root))) as project:
        project.start(**limits)
        before = {}
        for batch in batches:
            for operation in batch:
                perform(project.path, *operation)
                if operation[0] == "hardlink" and limits:
                    break  # A link that is gone again by the next look needs a watch on its file.
            look = project.resume() if batch[0][0] == "resume" else project.scan()

            after = walk(project.path)
            assert {change.path: (change.before, change.after) for change in look.changes} == {
                path: (before.get(path), after.get(path))
                for path in {*before, *after}
                if before.get(path) != after.get(path)
            }
            assert all(state.blob in project.blobs for state in after.values() if state.blob)
            before = after


@settings(max_examples=150)
@given(
    batches(["a", "b", ".venv"], "write write grow mkdir ignore remove move also resume"),
    watching,
    st.sampled_from([6, 1000]),
)
def test_every_path_is_either_recorded_truly_or_named_as_not_covered(batches, limits, cap):
    with tempfile.TemporaryDirectory() as root, closing(TrackedFolder(Path(root))) as project:
        for operation in batches[0]:
            perform(project.path, *operation)
        project.start(file_bytes=100, ignored_file_bytes=50, paths=cap, **limits)
        for batch in batches[1:]:
            before = walk(project.path)
            for operation in batch:
                perform(project.path, *operation)
            also = [name for verb, name, _ in batch if verb == "also"]
            look = project.resume() if batch[0][0] == "resume" else project.scan(*also)

            after, known = walk(project.path), project.inventory()
            for change in look.changes:
                assert (change.before, change.after) == (
                    before.get(change.path),
                    after.get(change.path),
                )
            for path in {*after, *known.files} - {*known.uncovered}:
                if known.files.get(path) != after.get(path):
                    assert path not in known.files
                    above = (folder.as_posix() for folder in Path(path).parents)
                    nearest = next(f for f in above if f in {".", *known.files, *known.uncovered})
                    assert nearest in known.uncovered


@settings(max_examples=60)
@given(batches(["a", "b", "\udcff"], "write write mkdir symlink remove move chmod"))
def test_undo_restores_the_folder_and_redo_takes_that_back(batches):
    with tempfile.TemporaryDirectory() as root, closing(TrackedFolder(Path(root))) as project:
        project.start()
        looks, states = [], []
        for batch in batches:
            for operation in batch:
                perform(project.path, *operation)
            looks.append(project.scan())
            states.append(walk(project.path))

        plan = project.undo(*looks[1:])
        assert walk(project.path) == states[0]

        write_changes(project.path, [change.reversed() for change in plan.changes], project.blobs)
        assert walk(project.path) == states[-1]
