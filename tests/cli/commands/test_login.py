import os
import pty
import stat

import pytest

from refold.events.secrets.masking import MaskedStream, Secrets
from refold.events.store.home import Home
from refold.runtime.project.keys import Keys
from support import file_keyring
from support.user import DONE, KEY, shell

STORED = "stored7c1e0b2d48e6a3c54f9a"


@pytest.fixture(autouse=True)
def no_keyring(user):
    user.env |= file_keyring.NO_KEYRING


@pytest.fixture
def keyring(user):
    user.env |= file_keyring.variables(user.root / "keyring")
    return user.root / "keyring"


def log_in(user, *arguments, key=STORED):
    return user.run("login", *arguments, input=f"{key}\n".encode())


def sent_key(user, *flags):
    [request] = user.ask("Go.", [DONE], *flags).expect().requests
    return request.headers["authorization"].removeprefix("Bearer ")


def test_without_a_keyring_a_key_is_kept_in_an_owner_only_file(user):
    del user.env["DEEPSEEK_API_KEY"]
    run = log_in(user, key=f"\ufeff\r\n  {STORED} \r").expect()
    path = user.home / "credentials.json"

    assert str(path) in run.out and STORED not in run.out + run.err
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert sent_key(user) == STORED
    user.run("logout").expect()
    assert STORED.encode() not in user.stored()
    missing = user.ask("Go.").expect(2).err
    assert "DEEPSEEK_API_KEY" in missing and "refold login" in missing


def test_with_a_keyring_no_file_holds_the_key(user, keyring):
    del user.env["DEEPSEEK_API_KEY"]
    assert "keyring" in log_in(user).expect().out
    assert sent_key(user) == STORED
    assert STORED.encode() not in user.stored()

    user.run("logout", "deepseek").expect()
    assert keyring.read_text() == "{}"


def test_a_keyring_that_keeps_nothing_is_not_trusted(user):
    user.env["PYTHON_KEYRING_BACKEND"] = "keyring.backends.null.Keyring"
    assert "credentials.json" in log_in(user).expect().out


def test_a_locked_keyring_stops_only_the_provider_that_needs_it(user, keyring):
    log_in(user, "openai").expect()
    keyring.with_suffix(".locked").touch()

    assert sent_key(user) == KEY
    assert "Unlock it" in user.ask("Go.", [DONE], "--model", "openai").expect(2).err


def test_an_exported_key_starts_without_the_keyring(user, keyring):
    log_in(user, "openai").expect()
    imported = user.ask("Go.", env=user.env | {"PYTHONPROFILEIMPORTTIME": "1"}).expect().err

    assert "runtime.project.keys" in imported
    assert not any(name in imported for name in ("keyring", "tomlkit", "jwt", "trafilatura"))


@pytest.mark.parametrize("flags", [(), ("--no-keyring",)])
def test_a_stored_key_of_another_provider_is_masked_and_kept_from_commands(user, keyring, flags):
    log_in(user, "openai", *flags).expect()
    user.write("notes", STORED)
    first = user.ask("Go.", [shell("cat notes"), DONE]).expect()
    assert user.events("tool_finished")[0]["output"] == "[masked openai key]"
    assert STORED.encode() not in user.logged() + first.last_body

    user.ask("Go.", [shell("echo ${COPY:-none}"), DONE], env=user.env | {"COPY": STORED}).expect()
    assert user.events("tool_finished")[0]["output"] == "none\n"


@pytest.mark.parametrize("cut", range(1, len(STORED)))
def test_an_unread_key_is_masked_wherever_a_stream_splits_it(cut):
    secrets = Secrets()
    secrets.expect([STORED[:8]], len(STORED), lambda: secrets.add("key", [STORED]))
    stream, taken = MaskedStream(secrets), []
    for piece in (f"a {STORED[:cut]}", f"{STORED[cut:]} b"):
        stream.add(piece)
        taken += stream.take()

    assert "".join([*taken, *stream.take(last=True)]) == "a [masked key] b"


def test_the_environment_comes_before_a_login_and_a_login_before_dotenv(user):
    user.write(".env", "\ufeff\r\n  export DEEPSEEK_API_KEY = ' from-dotenv-file '  \r\n\r\n")
    assert "DEEPSEEK_API_KEY is set" in log_in(user).expect().err
    assert Keys(user.env, user.project).for_provider("deepseek") == KEY
    del user.env["DEEPSEEK_API_KEY"]
    assert Keys(user.env, user.project).for_provider("deepseek") == STORED
    assert ".env is still set" in user.run("logout").expect().err
    assert Keys(user.env, user.project).for_provider("deepseek") == "from-dotenv-file"


def test_a_login_serves_its_provider_by_any_name_and_no_other(user):
    log_in(user, "glm").expect()
    keys = Keys({}, user.project, Home(user.home))

    assert keys.for_provider("zai") == keys.for_provider("glm") == STORED
    assert not keys.has("deepseek") and not keys.has("zai-coding") and not keys.has("nothing")
    assert keys.for_provider("ollama") == ""


def test_the_variable_of_a_provider_in_the_settings_is_a_secret_too(user):
    user.configure('[providers.mine]\nbase_url = "https://llm.example/v1"\nkey_variable = "MINE"\n')
    keys = Keys(user.env | {"MINE": STORED}, user.project)

    assert keys.for_provider("mine") == STORED
    assert keys.secrets.mask(STORED) == "[masked MINE]" and "MINE" not in keys.command_environment


def test_a_typed_key_is_not_shown(user):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with user.start("login", "openai", start_new_session=True, **streams) as process:
        shown = b""
        while b"hidden" not in shown:
            shown += os.read(ours, 1024)
        os.write(ours, f"{STORED}\n".encode())
        assert process.wait(30) == 0
    shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)

    assert b"Saved" in shown and STORED.encode() not in shown
    assert STORED.encode() in user.stored()


@pytest.mark.parametrize("given", ["", "two words", "clé-0123456789", "x" * 10**5], ids=len)
def test_what_is_no_key_is_refused(user, given):
    assert "key" in log_in(user, key=given).expect(2).err
    assert not (user.home / "credentials.json").exists()


def test_logins_at_the_same_time_all_stay(user):
    names = ["openai", "anthropic", "xai", "zai"]
    (user.root / "key").write_text(STORED)
    processes = []
    for name in names:
        with (user.root / "key").open() as key:
            processes.append(user.start("login", name, "--no-keyring", stdin=key))
    for process in processes:
        process.communicate(timeout=60)

    asked = user.run("logout").expect(2).err
    assert all(name in asked for name in names)


def test_a_damaged_file_is_named_and_left_alone(user):
    user.home.mkdir()
    (user.home / "credentials.json").write_text('{"openai": ')

    assert "credentials.json is damaged" in log_in(user).expect(2).err
    assert (user.home / "credentials.json").read_text() == '{"openai": '
