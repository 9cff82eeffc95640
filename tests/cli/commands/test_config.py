import codecs
import json
import stat
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from refold.events.errors import UsageError
from refold.runtime.config import settings
from refold.runtime.project.settings_file import save, value_from
from support.user import KEY

WRITTEN = """\
# My settings.
effort = "high"  # Enough.

[rules]
# Never.
deny = ["run(git push *)"]
"""


@pytest.fixture
def file(user):
    user.configure(WRITTEN)
    return user.home / "config.toml"


def test_each_value_is_shown_with_where_it_came_from(user, file):
    user.env["REFOLD_MAX_STEPS"] = " 7 "
    shown = json.loads(user.run("config", "--json").expect().out)

    assert shown["effort"] == {"value": "high", "source": f"{file}, line 2"}
    assert shown["rules.deny"] == {"value": ["run(git push *)"], "source": f"{file}, line 6"}
    assert shown["max_steps"] == {"value": 7, "source": "REFOLD_MAX_STEPS"}
    assert shown["rules.allow"]["source"] == shown["network"]["source"] == "default"


def test_no_key_or_password_is_shown_or_saved(user, file):
    file.write_text(
        f'searxng_url = "https://me:hunter2go@search.example"\n'
        f'[providers.deepseek]\noptions = {{ extra = [{{ key = "{KEY}" }}] }}\n'
    )
    for flags in ((), ("--json",)):
        out = user.run("config", *flags).expect().out
        assert "search.example" in out and KEY not in out and "hunter2go" not in out

    refused = user.run("config", "set", "model", KEY).expect(2).err
    assert "refold login" in refused and KEY not in refused


def test_set_and_unset_from_the_command_line(user):
    user.run("config", "set", "allow_hosts", "a.example", "b.example").expect()
    run = user.run("config", "set", "web", "true", env=user.env | {"REFOLD_WEB": "0"}).expect()
    assert "REFOLD_WEB is set" in run.err
    user.run("config", "unset", "web").expect()

    assert (user.home / "config.toml").read_text() == 'allow_hosts = ["a.example", "b.example"]\n'
    assert "Did you mean model?" in user.run("config", "set", "modle", "x").expect(2).err


@pytest.mark.parametrize(
    ("name", "words", "value"),
    [
        ("model", [" zai/glm-5.1 "], "zai/glm-5.1"),
        ("max_cost", ["1.5"], 1.5),
        ("network", ["false"], False),
        ("model", ["true-model"], "true-model"),
        ("hidden", ["2024"], ["2024"]),
        ("hidden", ['["a", "b"]'], ["a", "b"]),
        ("rules.allow", ["run(ls *)"], ["run(ls *)"]),
        ("providers.x.prices", ["{ input = 1 }"], {"input": 1}),
    ],
)
def test_typed_values_need_no_toml(name, words, value):
    assert value_from(name, words) == value


@pytest.mark.parametrize("bom", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_saving_keeps_every_other_byte(user, file, bom, ending):
    def as_saved(text):
        return bom + text.replace("\n", ending).encode()

    file.write_bytes(as_saved(WRITTEN))
    save(user.home, "effort", "low")
    save(user.home, "rules.ask", ["run(rm *)"])
    assert file.read_bytes() == as_saved(WRITTEN.replace("high", "low") + 'ask = ["run(rm *)"]\n')

    save(user.home, "web", True)
    assert b"\n" not in file.read_bytes().replace(ending.encode(), b"")
    assert settings.load(user.home, {}).values.web


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# No final newline",
        'rules.deny = ["run(a)"]\nweb = true',
        'rules = { deny = ["run(a)"] }\nproviders = { zai = { window = 999 } }\n',
        "providers.zai.window = 999\nproviders.xai.window = 999\n[rules]\n",
        'providers.zai.options.a = 1\nrules.deny = ["run(a)"]\n',
        '[providers.zai]\nwindow = 999\n[rules]\ndeny = [\n  "run(a)", # Why\n]\n[providers.xai]\n',
    ],
)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("effort", "low"),
        ("rules.allow", ['run(echo "é" *)']),
        ("providers.zai.prices", {"input": 1, "output": 2}),
        ("providers.zai.models.m.window", 4096),
        ("providers.openai.window", 4096),
        ("providers.zai.options.b.c", 1),
    ],
)
def test_one_setting_changes_however_the_file_is_laid_out(user, file, text, name, value):
    file.write_text(text)
    table = expected = tomllib.loads(text)
    *outer, last = name.split(".")
    for each in outer:
        table = table.setdefault(each, {})
    table[last] = value

    save(user.home, name, value)
    assert tomllib.loads(file.read_text()) == expected
    save(user.home, name, None)
    assert name not in {n for n, _, source in entries(user) if source != settings.DEFAULT}


def entries(user):
    return settings.load(user.home, {}).entries()


def test_a_link_stays_a_link_and_its_target_keeps_its_mode(user, file):
    target = file.rename(user.root / "dotfile.toml")
    target.chmod(0o644)
    file.symlink_to(target)
    save(user.home, "web", True)

    assert file.is_symlink() and "web = true" in target.read_text()
    assert stat.S_IMODE(target.stat().st_mode) == 0o644


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("effort", "huge", "off, low, high, max"),
        ("model", "nowhere", "no provider 'nowhere'"),
        ("rules.dney", ["run(a)"], "allow, ask and deny"),
        ("rules.deny", ["git push"], "not a valid rule"),
        ("providers.mine.model", "m", "needs a base_url"),
        ("effort.level", "low", "not a table"),
        ("searxng_url", "search.example", "http://"),
        ("allow_hosts", ["https://a.example/"], "cannot allow the host"),
        ("a..b", "x", "not a setting's name"),
    ],
)
def test_what_would_not_load_is_not_written(user, file, name, value, said):
    with pytest.raises(UsageError, match=said):
        save(user.home, name, value)
    assert file.read_text() == WRITTEN


def test_a_bad_value_can_be_put_right_but_a_syntax_error_is_left_to_its_owner(user, file):
    file.write_text('effort = "huge"\n')
    user.run("config", "set", "effort", "low").expect()

    file.write_text('effort = "low"\nweb = \n')
    for command in (("config",), ("config", "set", "web", "true"), ("-p", "Go.")):
        said = user.run(*command).expect(2).err
        assert str(file) in said and "line 2" in said
    assert file.read_text() == 'effort = "low"\nweb = \n'


def test_an_unknown_setting_warns_and_can_be_removed(user, file):
    file.write_text("\ncolour = 1\n")
    assert "line 2: there is no setting 'colour'" in user.run("config").expect().err
    assert save(user.home, "colour", None) and "colour" not in file.read_text()


def test_a_bom_crlf_blank_lines_and_stray_spaces_change_nothing(user, file):
    clean = settings.load(user.home, {}).values
    untidy = "".join(f"  {line} \t\r\n\r\n" for line in WRITTEN.splitlines())
    file.write_bytes(untidy.replace('"high"', '" high "').encode("utf-8-sig"))

    assert settings.load(user.home, {}).values == clean != settings.Values()


def test_saves_at_the_same_time_all_land(user):
    names = [f"providers.zai.models.m{index}.window" for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: save(user.home, name, 4096), names))

    assert set(names) <= {name for name, _, _ in entries(user)}
