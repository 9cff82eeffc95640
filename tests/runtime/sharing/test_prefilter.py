"""Ruling text out in bulk changes no result. Each search is compared with the plain way."""

import json
import re
from itertools import product
from pathlib import PurePath

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.secrets import patterns
from refold.events.secrets.masking import Secrets
from refold.events.secrets.redaction import Unescaped, as_bytes, merged
from refold.events.store.blobs import BlobStore
from refold.events.values import Text, ToolCall, Usage
from refold.runtime.history.ignored_files import ever_ignored_among
from refold.runtime.sharing.mask import Masker, StreamMasker
from refold.runtime.sharing.privacy import Phrases, phrases_of
from refold.runtime.sharing.rewrite import OverlayBlobStore
from refold.sandbox.git.ignores import RecordedIgnores
from support.exports import TOKEN

BODY = "Zq7Kp2Lm9Xw4" * 6
TAILS = [BODY, f"live_{BODY}", f"s_{BODY}", f"b-{BODY}", f"AgE{BODY}", f"={BODY}", "Q7W2" * 4 + " "]
TAILS += ["0f3a" * 16, "Q7W2" * 15, f"{BODY[:22]}.{BODY}", f"{BODY}.eyJ{BODY}.{BODY}"]
TAILS += ["app:pw0rd@db", f"T1/B2/{BODY}", f" PRIVATE KEY-----\n{BODY}\n", f"p_{BODY}"]
FORMATS = [start + tail for start in patterns._STARTS for tail in TAILS]
PIECES = st.sampled_from(
    [*'\\\\nrtua" \n\t\f', "\\u0061", "\\u005c", "é", "\udcff", "word", "0061"]
)
VALUES = st.lists(st.lists(PIECES, min_size=1, max_size=4).map("".join), max_size=3)
SPELLINGS = [
    lambda text: text,
    json.dumps,
    lambda text: json.dumps(json.dumps(text, ensure_ascii=False), ensure_ascii=False),
    lambda text: re.sub("[^nrtu]", r"\\\g<0>", text),
    lambda text: f"\\u{ord(text[0]):04x}{text[1:]}",
]


def plain_spans(values, text):
    """Search for every value and every format, without ruling any out."""
    plain = Unescaped(text)
    spellings = {each for value in values for each in (value, json.dumps(value)[1:-1])}
    spellings |= {Unescaped(each).text for each in spellings}

    def places(text):
        return [found.span() for each in spellings for found in re.finditer(re.escape(each), text)]

    formats = [
        found.span(found.re.groups)
        for start in patterns._FORMATS
        for found in patterns._format(start).finditer(plain.text)
        if patterns._is_real(found)
    ]
    keys = patterns.spans(plain.text, {"-----BEGIN"})
    return merged(places(text) + plain.in_original([*places(plain.text), *formats, *keys]))


def test_every_format_is_found_in_every_spelling():
    secrets = Secrets().with_patterns()
    for start in patterns._STARTS:
        texts = [f" {spell(start + tail)} " for tail in TAILS for spell in SPELLINGS]
        expected = [plain_spans([], text) for text in texts]

        assert any(expected), start
        assert [merged(secrets.spans(text)) for text in texts] == expected


@settings(max_examples=400)
@given(VALUES, st.data())
def test_secrets_and_private_lines_are_found_as_by_the_plain_search(values, data):
    sought = st.sampled_from(values + FORMATS[::7]) | st.sampled_from(values or ["a"])
    spelled = st.builds(lambda spell, text: spell(text), st.sampled_from(SPELLINGS), sought)
    text = "".join(data.draw(st.lists(PIECES | spelled, max_size=8)))
    secrets, lines = Secrets.exactly(values).with_patterns(), phrases_of("\n".join(values), 1)
    unfiltered = Phrases(lines)
    unfiltered.candidates = lambda text: lines

    assert merged(secrets.spans(text)) == plain_spans(values, text)
    assert secrets.occur_in(as_bytes(text)) == bool(plain_spans(values, text))
    assert Phrases(lines).spans(text) == unfiltered.spans(text)


def test_a_value_that_is_added_or_read_later_is_found():
    known = Secrets()
    wider = known.with_patterns()
    assert not wider.spans("first-value second-value")

    known.add("first", ["first-value"])
    known.expect(["sec"], 12, lambda: known.add("second", ["second-value"]))

    assert wider.spans("first-value") == [(0, 11)] and wider.spans("second-value") == [(0, 12)]


NAMES = ["a", "b.log", "é", "out"]
PATHS = ["/".join(names) for depth in (1, 2, 3) for names in product(NAMES, repeat=depth)]
RULES = st.lists(
    st.sampled_from(["*.log", "!b.*", "/a/é", "out/", "a/**/out", "?", "!*/", "[o]ut"])
)


@settings(max_examples=40)
@given(RULES, RULES)
def test_folders_of_files_are_ignored_as_when_each_file_is_matched(tmp_path_factory, top, inner):
    files = {".gitignore": "\n".join(top).encode(), "a/.gitignore": "\n".join(inner).encode()}
    rules, expected = RecordedIgnores(files), set()
    rules.load("a")
    for path in PATHS:
        folders = (str(folder) for folder in PurePath(path).parents[:-1])
        if rules.ignores(path, is_folder=False) or any(
            rules.ignores(folder, is_folder=True) for folder in folders
        ):
            expected.add(path)

    assert ever_ignored_among(PATHS, tmp_path_factory.mktemp("empty"), [files]) == expected


class Unfiltered:
    def __init__(self, finder):
        self.spans, self.candidates = finder.spans, lambda text: {"anything"}


EVENTS = [
    lambda text: ev.ModelDelta(text=(text[:2], text[2:])),
    lambda text: ev.ModelDelta(reasoning=(text,), calls={0: (text,), 1: ("{",)}),
    lambda text: ev.ToolOutput(text=text),
    lambda text: ev.ToolFinished(call_id="a", outcome="ok", output=text, exit_code=10 ** len(text)),
    lambda text: ev.ToolStarted(call_id="a", tool="shell", command="serve", git_refs={text: ""}),
    lambda text: ev.JobStarted(call_id="a", job=1),
    lambda text: ev.ModelRequested(sha256="", size=0, tail=text),
    lambda text: ev.ModelReplied(
        parts=(Text(text), ToolCall("a", "shell", text)), stop="end", usage=Usage(), cost=0
    ),
]
TEXTS = [TOKEN, "a private line", json.dumps('pass"word'), "pass\\u0022word", "harmless"]


@settings(max_examples=150)
@given(st.randoms(use_true_random=True))
def test_events_are_masked_as_when_each_field_is_searched(tmp_path_factory, random):
    events = []
    for _ in range(random.randrange(1, 8)):
        events += [ev.ModelRequested(sha256="", size=0, tail="")] * random.choice([0, 0, 199])
        text, usual = random.choice(TEXTS), random.choice(EVENTS)
        cut = random.randrange(len(text))
        events += usual(text[:cut]), random.choice([usual, *EVENTS[:4]])(text[cut:])
    events = [replace(event, seq=seq) for seq, event in enumerate(events, 1)]
    blobs = OverlayBlobStore(BlobStore(tmp_path_factory.getbasetemp() / "no-blobs"))
    finders = Secrets.exactly(['pass"word']).with_patterns(), Phrases({"a private line"})

    for kind in (Masker, StreamMasker):
        quick, plain = kind(blobs, *finders), kind(blobs, *map(Unfiltered, finders))

        assert list(quick.events(events)) == list(plain.events(events))
        assert quick.count == plain.count
