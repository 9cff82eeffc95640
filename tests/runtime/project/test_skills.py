import pytest

from refold.runtime.project.front_matter import split
from support.approvals import command, turn
from support.project_files import AS_SAVED
from support.rules import texts

PDF = (
    "---\nname: pdf\ndescription: >-\n  Fills in\n  forms.\n---\nOpen $0, then $1. All: $ARGUMENTS"
)


def said_for(user, prompt):
    return "\n".join(texts(user.work(prompt)[1][-1].body, "user"))


@pytest.mark.parametrize("saved", AS_SAVED.values(), ids=AS_SAVED)
def test_the_description_comes_first_and_the_body_when_the_model_reads_it(user, saved):
    path = user.keep(".claude/skills/pdf/SKILL.md", saved(PDF))

    outcome = turn(user, command(f"cat {path}"))

    assert f"- pdf ({path}): Fills in forms.\n" in outcome.said[0]
    assert b"Open $0" not in outcome.requests[0].body
    assert "Open $0" in outcome.results[0]


@pytest.mark.parametrize("name", ["/pdf", "/skill:pdf"])
def test_a_slash_invokes_a_skill_with_its_arguments(user, name):
    user.write(".agents/skills/pdf/SKILL.md", PDF + " It costs $1.50.")

    said = said_for(user, f"{name} 'a b.pdf' $0")

    assert "Open a b.pdf, then $0. All: 'a b.pdf' $0 It costs $1.50." in said


def test_a_command_is_for_the_user_and_starts_no_program(user):
    user.write(".claude/commands/git/ship.md", "Ship $ARGUMENTS. Status: !`touch ran`")

    assert said_for(user, "/usr/bin is full") == "/usr/bin is full"
    assert "Ship it. Status" in said_for(user, "/git:ship it")
    assert not (user.project / "ran").exists()


def test_a_skill_says_who_may_invoke_it(user):
    for name, field in (("a", "disable-model-invocation: true"), ("b", "user-invocable: false")):
        user.write(f".claude/skills/{name}/SKILL.md", f"---\ndescription: x\n{field}\n---\nbody")

    said = said_for(user, "/b")

    assert "- b (" in said and "- a (" not in said and "body" not in said
    assert "body" in said_for(user, "/a")


def test_a_project_cannot_replace_a_skill_of_the_users(user):
    user.keep(".claude/commands/pdf.md", "the user's")
    user.write(".agents/skills/pdf/SKILL.md", PDF)

    said = said_for(user, "/pdf")

    assert "the user's" in said and "forms" not in said


def test_a_broken_skill_is_named_and_the_rest_go_on(user):
    user.write(".agents/skills/pdf/SKILL.md", PDF)
    user.write(".agents/skills/open/SKILL.md", "---\nname: open\n")
    user.write(".agents/skills/mute/SKILL.md", "---\nname: mute\n---\n")
    (user.project / ".agents/skills/loop").symlink_to(".")

    run = user.ask("Go.").expect()

    assert "open/SKILL.md: its front matter has no closing ---" in run.err
    assert "mute/SKILL.md: its front matter has no description" in run.err
    assert run.last_body.count(b"Fills in forms.") == 1


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("Use when: asked", "Use when: asked"),
        ("[file] [line]", "[file] [line]"),
        ('"Say \\"hi\\"\n  \\u4f60" # why', 'Say "hi" 你'),
        ("'It''s # here'", "It's # here"),
        ('"Quoted" and not', '"Quoted" and not'),
        ("|\n  one: 1\n\n  # two\n# a comment", "one: 1 # two"),
        ("\n  On the\n  next lines\n# a comment", "On the next lines"),
    ],
)
def test_front_matter_is_read_as_its_author_meant(written, meant):
    fields, body = split(f"---\ndescription: {written}\nmetadata:\n  description: no\n---\na\n---")

    assert (fields["description"], body) == (meant, "a\n---")
