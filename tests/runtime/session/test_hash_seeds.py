"""Nothing that the model is sent may depend on the order of a set.

Warm runs share one hash seed, so these tests start a new interpreter for each run.
"""

import json

from support.user import DONE, add_file, shell


def test_a_session_that_resumes_under_other_hash_seeds_only_extends_its_requests(user):
    user.starts_warm = False
    for name in ("review", "deploy", "lint", "release", "profile"):
        skill = f"---\nname: {name}\ndescription: How to {name}.\n---\nDo it.\n"
        user.write(f".agents/skills/{name}/SKILL.md", skill)
    user.write("AGENTS.md", "Be brief.\n")

    user.env["PYTHONHASHSEED"] = "1"
    first = user.ask("Go.", [add_file("a.txt"), shell("true"), DONE], "--trust").expect()
    earlier, context = json.loads(first.last_body), user.events("context_added")
    assert b"How to deploy." in first.last_body

    for seed in ("2", "3"):
        user.env["PYTHONHASHSEED"] = seed
        body = user.ask("More.", [DONE], "--continue", "--trust").expect().last_body
        later = json.loads(body)
        extended = earlier | {"input": earlier["input"] + later["input"][len(earlier["input"]) :]}
        assert json.dumps(later) == json.dumps(extended)  # The order of the keys counts too.
        earlier = later

    assert not user.events("tools_changed")
    assert user.events("context_added") == context
    user.env["PYTHONHASHSEED"] = "4"
    user.run("verify").expect()
    user.run("replay").expect()
