import json

from hypothesis import given
from hypothesis import strategies as st

from refold.events.secrets.masking import MaskedStream, Secrets

KEY = "sk-abc123sk-abc"
SECRETS = Secrets({KEY: "THE_KEY", "none": "LOCAL"})


def streamed(pieces):
    stream, released = MaskedStream(SECRETS), []
    for piece in pieces:
        stream.add(piece)
        released += stream.take()
    return [*released, *stream.take(last=True)]


@given(st.lists(st.sampled_from([KEY, "s", "sk-", " ", "\n", "abc"])), st.integers(1, 20))
def test_a_key_is_masked_however_it_is_split(words, size):
    text = "".join(words)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]

    assert "".join(streamed(pieces)) == text.replace(KEY, "[masked THE_KEY]")


def test_pieces_that_only_look_like_a_keys_start_keep_their_boundaries():
    pieces = ["it", " works", " a", "sk", "-", "abs", "none"]
    assert streamed(pieces) == pieces


def test_the_masks_of_an_export_or_a_purge_are_recognised_too():
    assert SECRETS.mask_in("KEY=[masked ******] # and more") == "[masked ******]"
    assert SECRETS.mask_in("the word [masked] alone") is None


def test_a_value_is_masked_as_json_escapes_it_too():
    secrets = Secrets({'pa"ss\\wörd': "PGPASSWORD"})

    assert secrets.mask(json.dumps(['pa"ss\\wörd'])) == '["[masked PGPASSWORD]"]'


def test_the_wider_set_follows_the_one_it_came_from_and_leaves_it_unchanged():
    token, secrets = "ghp_" + "a1" * 18, Secrets()
    wider = secrets.with_patterns(more=["hunter2"])
    secrets.add("LATER", ["added-later"])
    secrets.expect(["in-a-"], 12, lambda: secrets.add("KEYRING", ["in-a-keyring"]))
    text = f"added-later in-a-keyring hunter2 {token}"

    assert wider.mask(text) == f"[masked LATER] [masked KEYRING] ******* [masked {'*' * 31}]"
    assert wider.redact(text) == f"[masked **] [masked ***] ******* [masked {'*' * 31}]"
    assert secrets.mask(text) == f"[masked LATER] [masked KEYRING] hunter2 {token}"
