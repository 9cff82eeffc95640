import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold.sandbox.shell.patch_calls import ShellPatch, calls_apply_patch, patch_in

PATCH = '*** Begin Patch\n*** Add File: a\n+$HOME `date` $(x \\n "é" <<B\n*** End Patch\n'


@pytest.mark.parametrize(
    ("template", "folder"),
    [
        ("apply_patch <<'EOF'\n{}EOF", None),
        ("apply_patch <<EOF\n{}EOF\n", None),
        ('\n applypatch << "END-1"\n{}END-1\n\n', None),
        ("apply_patch <<\\P\n{}P", None),
        ("apply_patch <<'END PATCH'\n{}END PATCH", None),
        ("cat <<'EOF' | apply_patch\n{}EOF", None),
        ("apply_patch '{}'", None),
        ("cd sub && apply_patch <<'EOF'\n{}EOF", "sub"),
        ("cd 'a b' && cat <<EOF | apply_patch\n{}EOF", "a b"),
        ("cd a\\ b && apply_patch '{}'", "a b"),
    ],
)
def test_a_patch_is_taken_literally(template, folder):
    assert patch_in(template.format(PATCH)) == ShellPatch(PATCH, folder)


def test_a_dash_strips_leading_tabs():
    assert patch_in("apply_patch <<-EOF\n\t+\ta\n\tEOF") == ShellPatch("+\ta\n")


def test_a_double_quoted_patch_loses_only_its_escapes():
    assert patch_in('apply_patch "+\\"a\\"\n+\\$b \\n"') == ShellPatch('+"a"\n+$b \\n')


@given(st.text().filter(lambda text: "EOF" not in text))
def test_any_body_comes_out_as_it_went_in(body):
    assert patch_in(f"apply_patch <<'EOF'\n{body}\nEOF") == ShellPatch(body + "\n")


@pytest.mark.parametrize(
    "template",
    [
        "apply_patch <<'EOF'\n{}EOF\npytest",
        "apply_patch <<'EOF' && pytest\n{}EOF",
        "make; apply_patch <<'EOF'\n{}EOF",
        "cd a || apply_patch <<'EOF'\n{}EOF",
        "cd $X && apply_patch <<'EOF'\n{}EOF",
        "apply_patch <<'EOF'\nx\nEOF\napply_patch <<'EOF'\n{}EOF",
        "apply_patch < file",
    ],
)
def test_a_larger_script_is_not_a_patch_but_is_noticed(template):
    assert patch_in(template.format(PATCH)) is None
    assert calls_apply_patch(template.format(PATCH))


@pytest.mark.parametrize("command", ["grep apply_patch .", "cat <<'EOF'\napply_patch x\nEOF"])
def test_a_mere_mention_is_neither(command):
    assert patch_in(command) is None
    assert not calls_apply_patch(command)
