import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold.events.secrets.masking import Secrets
from support.exports import TOKEN

KEY_LINE = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj"
PEM = f"-----BEGIN RSA PRIVATE KEY-----\n{KEY_LINE}\n{KEY_LINE[::-1]}\nqX9z==\n-----END RSA"
redact = Secrets({"a known key": "KEY"}).with_patterns().redact


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("it is a known key.", "a known key"),
        (f"GH={TOKEN}", TOKEN[4:]),
        (f"\x1b[31m{TOKEN}", TOKEN[4:]),
        ("key:\nsk-" + "0f3a" * 8, "0f3a"),
        ("sk-ant-api03-" + "Zq_7" * 20, "Zq_7"),
        ("id AKIA" + "Q7W2E9R4T6Y1U8I3", "Q7W2"),
        ("aws_secret_access_key = " + "wJ4/" * 10, "wJ4"),
        ("postgres://app:p@ss1@db:5432/x", "ss1"),
        ('-H "Authorization: Bearer ' + "9fK2" * 8 + '"', "9fK2"),
        (PEM, KEY_LINE[:8]),
        (PEM, "qX9z"),
        (PEM.replace("\n", "\n+"), "qX9z"),
        (PEM.replace("\n", "\nkeys/id_rsa:12:"), KEY_LINE[::-1][:8]),
        (PEM[:110], KEY_LINE[:8]),
    ],
)
def test_a_credential_is_masked_also_inside_json(text, secret):
    assert secret in text and secret not in redact(text)
    assert secret not in json.loads(json.loads(redact(json.dumps(json.dumps(text)))))


@pytest.mark.parametrize(
    "code",
    [
        'api_key = os.environ["OPENAI_API_KEY"]',
        'headers = {"Authorization": f"Bearer {token}"}',
        "url = f'postgres://{user}:{password}@{host}/db'",
        "postgres://postgres:postgres@localhost and https://user:$TOKEN@host",
        "http://localhost:8080/@scope/name and ssh://git@host:22/x",
        "task-1234567890abcdefghijklmn and sk-learn-is-a-library-for-models",
        "export OPENAI_API_KEY=sk-" + "x" * 32,
        'if line.startswith("-----BEGIN PRIVATE KEY-----"):\n    parse(line)',
        "commit 3ec07c6f0a1b2c3d4e5f60718293a4b5c6d7e8f9",
    ],
)
def test_code_that_mentions_a_key_is_left_alone(code):
    assert redact(code) == code


def test_only_the_secret_looking_values_of_env_files_are_masked(tmp_path):
    lines = '\ufeffexport DB_PASSWORD="tr0ub4dor"\r\nHOST=db.internal\r\nPG_PASS=postgres\r\n'
    (tmp_path / ".env.local").write_text(lines + "X=9f8e7d6c5b4a39281706f5e4\n")
    (tmp_path / ".env.example").write_text("DB_PASSWORD=put-yours-here\n")
    secrets = Secrets().with_patterns(tmp_path)

    assert set(secrets) == {"tr0ub4dor", "9f8e7d6c5b4a39281706f5e4"}
    assert secrets.redact("use tr0ub4dor") == "use *********"


@given(st.text(), st.text(min_size=6).filter(lambda text: "*" not in text), st.text())
def test_a_mask_is_as_long_as_what_it_hides(before, secret, after):
    text = before + secret + after

    result = Secrets.exactly([secret]).redact(text)

    assert (len(result), len(result.encode())) == (len(text), len(text.encode()))


ESCAPES = st.sampled_from(["\\", "n", "t", '"', "\\u0061", "a", "\n", "é"])


@given(st.lists(ESCAPES, min_size=1, max_size=3), st.lists(ESCAPES, max_size=10))
def test_the_quick_search_agrees_with_the_full_one(secret, text):
    secrets = Secrets.exactly(["".join(secret)])

    assert secrets.occur_in("".join(text).encode()) == bool(secrets.spans("".join(text)))
