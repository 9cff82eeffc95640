"""The user's other credentials are masked in output. Ordinary text and test data are not."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold.events.secrets.output import TOKEN_MASK, MaskedOutput, OutputMasker
from refold.events.store.home import Home
from refold.runtime.project.keys import Keys
from support.exports import members
from support.project_files import AS_SAVED
from support.rules import texts
from support.scripted_provider import Reply, ToolCall
from support.user import DONE, add_file, shell

SECRET = "q7Lm2Xv9Rt4Kp8Wz"
GITHUB = "ghp_" + "Zx81Qw" * 6
JWT = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0In0.dBjftJeZ4CVPmB92K27uhbUJU1p1r"
KEY_LINES = ["MIIEvQIBADANBgkqhkiG9w0BAQEFAASC" * 2, "b3BlbnNzaC1rZXktdjEAAAAABG5vbmUA" * 2]
PEM = "\n".join(["-----BEGIN PRIVATE KEY-----", *KEY_LINES, "-----END PRIVATE KEY-----\n"])


def masker_of(user, **variables):
    return OutputMasker(Keys(user.env | variables, user.project).secrets)


@pytest.mark.parametrize(
    "name",
    [
        "GITHUB_TOKEN",
        "AWS_SECRET_ACCESS_KEY",
        "PGPASSWORD",
        "MYSQL_PWD",
        "SSHPASS",
        "AZURE_DEVOPS_EXT_PAT",
        "STRIPE_KEY",
        "TF_TOKEN_app_terraform_io",
        "npm_config__authToken",
        "SECRET_KEY_BASE",
    ],
)
def test_a_variable_is_a_credential_by_its_name(user, name):
    assert masker_of(user, **{name: SECRET}).mask(f"<{SECRET}>") == f"<[masked {name}]>"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OLDPWD", "/gone/project-2024"),
        ("GPG_KEY", "A035C8C19219BA821ECEA86B64E628F8D684696D"),
        ("GITHUB_SHA", "9fceb02d0ae598e95dc970b74767f19372d61af8"),
        ("SSH_AUTH_SOCK", "/tmp/ssh-XXXXXXa1b2c3/agent.1234"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("MAX_THINKING_TOKENS", "31999"),
        ("PASSWORD_STORE_DIR", "store-2024"),
        ("PROXY_BYPASS", "intranet-01.example"),
        ("PGPASSWORD", "postgres"),
        ("API_TOKEN", "your_token_here"),
    ],
)
def test_other_variables_are_left_alone(user, name, value):
    assert masker_of(user, **{name: value}).mask(f"{name}={value}") == f"{name}={value}"


def test_a_password_that_is_a_word_is_masked_only_after_its_name(user):
    masker = masker_of(user, PGPASSWORD="sunshine", DB="mysql://app:rainbow@db/app")

    assert masker.mask("sunshine.py and a rainbow") == "sunshine.py and a rainbow"
    for shown in ("PGPASSWORD=sunshine", "{'PGPASSWORD': 'sunshine'}", "mysql://app:rainbow@db"):
        assert "[masked " in masker.mask(shown)
        assert masker.mask_in(masker.mask(shown))


@pytest.mark.parametrize("saved", AS_SAVED.values(), ids=AS_SAVED)
def test_the_files_of_package_managers_and_other_tools_are_read(user, saved):
    files = {
        ".npmrc": "registry=https://npm.example/\n//npm.example/:_authToken=%s\n",
        ".cache/huggingface/token": "%s\n",
        ".config/pip/pip.conf": "[global]\nindex-url = https://me:%s@pypi.example/simple\n",
        ".pip/pip.conf": "[global]\nindex-url = https://%s@pypi.example/simple\n",
        ".gem/credentials": "---\n:rubygems_api_key: %s\n",
        ".m2/settings.xml": "<server><username>me</username><password>%s</password></server>",
        ".terraform.d/credentials.tfrc.json": '{"credentials": {"tf.example": {"token": "%s"}}}',
        ".terraformrc": 'credentials "tf.example" {\n  token = "%s"\n}\n',
        ".gradle/gradle.properties": "nexusPassword=%s\n",
        ".nuget/NuGet/NuGet.Config": '<add key="ClearTextPassword" value="%s" />',
        ".zshrc": "export EDITOR=vim\nexport CI_TOKEN='%s'\nexport X_TOKEN=$(pass show x)\n",
        "../project/backend/.env": "DB_PASSWORD=%s # for staging\n",
    }
    for number, (name, text) in enumerate(files.items()):
        user.keep(name, saved(text % f"{number}{SECRET}{number}"))
    masker = masker_of(user)

    for number, (name, text) in enumerate(files.items()):
        before, _, after = text.partition("%s")
        masked = masker.mask(text % f"{number}{SECRET}{number}")
        assert SECRET not in masked, name
        assert masked.startswith(before)
        assert masked.endswith(after)


@pytest.mark.parametrize(
    "text",
    [
        'password = os.environ["DB_PASSWORD"]; token = lexer.next_token()',
        'headers = {"Authorization": f"Bearer {access_token_for_user}"}',
        "Bearer authenticationTokenProvider",
        ".sk-estimator-doc-link-2 { color: red } task-0123456789abcdefghijklmn",
        "AKIAIOSFODNN7EXAMPLE and ghp_xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx",
        "postgres://app:app@db/app redis://:password123@cache ssh://git@example.com:22/x",
        "commit 9fceb02d0ae598e95dc970b74767f19372d61af8 550e8400-e29b-41d4-a716-446655440000",
    ],
)
def test_code_and_examples_are_not_masked(user, text):
    assert masker_of(user).mask(text) == text


def test_a_default_in_the_template_or_the_tests_is_not_masked(user):
    user.write(".env", f"SECRET_KEY=dev-key-1\nDB_PASSWORD=letmein42\nAPI_TOKEN={SECRET}\n")
    user.write(".env.example", "SECRET_KEY=dev-key-1\n")
    user.write("tests/conftest.py", f"login('letmein42', '{SECRET}')")

    masked = masker_of(user).mask(f"dev-key-1 letmein42 {SECRET}")

    assert masked == "dev-key-1 letmein42 [masked API_TOKEN]"


def test_a_secret_is_masked_however_the_output_is_split(user):
    masker = masker_of(user, DB_PASSWORD=f"a sk-{SECRET}", PGPASSWORD="sunshine")
    masker.refresh = lambda output: None  # No file changes here.
    secrets = [GITHUB, JWT, PEM, f"a sk-{SECRET}", f"Bearer {SECRET}{SECRET}"]
    secrets += [
        f"x://me:{SECRET}@host",
        "PGPASSWORD=sunshine",
        f"secret_access_key = {'Ab1+' * 10}",
    ]

    @given(st.lists(st.sampled_from([*secrets, "right?", "s", "\n"])), st.integers(1, 40))
    def check(words, size):
        text, stream, taken = " ".join(words), MaskedOutput(masker), ""
        for start in range(0, len(text), size):
            stream.add(text[start : start + size])
            taken += stream.take()

        taken += stream.take(last=True)
        assert taken.count("[masked ") == masker.mask(text).count("[masked ")
        assert not any(part in taken for part in ("Zx81", "dBjf", "MIIE", "q7Lm", "Ab1+", "sunsh"))

    check()
    assert all("[masked " in masker.mask(secret) for secret in secrets)


@pytest.mark.parametrize(
    "prompt", ["All right?", "Password:", ">>> ", "Serving at http://localhost:8000 ok"]
)
def test_the_prompt_of_a_waiting_program_is_not_held_back(user, prompt):
    stream = MaskedOutput(masker_of(user))
    stream.add(prompt)

    assert stream.take() == prompt


def test_commands_can_use_credentials_but_the_model_and_the_log_never_get_them(user):
    user.env |= {"GITHUB_TOKEN": GITHUB, "PGPASSWORD": "hunter2!"}
    user.keep(".npmrc", f"//npm.example/:_authToken={SECRET}\n")
    user.write("AGENTS.md", "The database password is hunter2!")
    user.keep("notes.txt", "x" * 30_000 + f"\n{JWT}\n{PEM}" + "y" * 30_000)
    commands = ("env", "cat ~/.npmrc ~/notes.txt", 'printf %s "$PGPASSWORD" | wc -c')

    run = user.ask(f"Is {GITHUB} set?", [shell(*commands), DONE]).expect()

    assert user.events("tool_finished")[-1]["output"].strip() == "8"
    assert b"GITHUB_TOKEN=[masked GITHUB_TOKEN]" in run.last_body
    recalled = user.run("log", "--json").out.encode() + user.logged() + run.last_body
    stored = [e["stored"]["blob"] for e in user.events("tool_output") if e.get("stored")]
    middle = b"".join(Home(user.home).blobs.get(digest) for digest in stored)
    assert TOKEN_MASK.encode() in middle
    for secret in (GITHUB, "hunter2!", SECRET, JWT, *KEY_LINES):
        assert secret.encode() not in recalled + middle


def test_tokens_in_tests_and_those_that_the_model_wrote_stay_readable(user):
    other = "ghp_" + "Kj73Hg" * 6
    user.write(".gitignore", "local.py\n")
    user.write("tests/test_auth.py", f"TOKEN = '{JWT}'\n")
    user.write("tests/local.py", f"TOKEN = '{other}'\n")
    script = [add_file("demo.py", GITHUB), shell("cat demo.py tests/*.py")]

    run = user.ask("Go", [*script, add_file("copy.py", TOKEN_MASK), DONE]).expect()

    read, refused = user.events("tool_finished")[1:]
    assert read["output"] == f"{GITHUB}\nTOKEN = '{TOKEN_MASK}'\nTOKEN = '{JWT}'\n"
    assert "Nothing was run" in json.dumps(refused)
    assert other.encode() not in run.last_body


def test_the_bash_harness_keeps_secret_variables_out_of_the_log(user):
    user.env["GITHUB_TOKEN"] = GITHUB
    user.keep("vault", SECRET)
    commands = ('A=$GITHUB_TOKEN; export DB_TOKEN="$(cat ~/vault)"', "echo ${#A} $DB_TOKEN")
    script = [Reply(calls=[ToolCall("bash", {"command": each})]) for each in commands]

    run = user.ask("Go", [*script, DONE], "--harness", "bash").expect()

    assert texts(run.last_body, "result")[-1].endswith("\n40 [masked DB_TOKEN]\n")
    assert GITHUB.encode() not in user.logged() and SECRET.encode() not in user.logged()


def test_purge_and_export_find_a_credential_that_was_unknown_when_it_was_logged(user):
    user.keep("notes", SECRET)
    user.ask("Go", [shell("cat ~/notes"), DONE]).expect()
    user.env["PGPASSWORD"] = SECRET
    assert SECRET.encode() in user.logged()

    user.run("export", "-o", export := user.root / "out.refold").expect()
    user.run("purge", user.log.stem, "--yes").expect()

    assert SECRET.encode() not in members(export)["session.jsonl"] + user.logged()


@pytest.mark.parametrize(
    "reading",
    [
        shell("cd a/b/c/d && cat .env"),
        shell("grep -r DB_ a"),
        Reply(calls=[ToolCall("read_file", {"path": "a/b/c/d/.env"})]),
    ],
    ids=["cat", "grep", "read_file"],
)
def test_a_file_of_secrets_is_masked_however_deep_it_is(user, reading):
    user.write("a/b/c/d/.env", f"DB_PASSWORD={SECRET}\n")

    _, requests = user.work("Go.", [reading, DONE])

    assert b"[masked DB_PASSWORD]" in requests[-1].body and SECRET.encode() not in user.logged()
