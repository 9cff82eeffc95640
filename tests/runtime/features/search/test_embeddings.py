import os
import shutil

import pytest

from refold.events.errors import RefoldError
from refold.runtime.index import CodeIndex
from support.code_search import Embeddings, found, opened
from support.scripted_provider import Reply, ToolCall
from support.user import DONE, KEY, wait_until

pytest.importorskip("numpy")

MINE_KEY = "mine-7d1f0c9a3b5e"


@pytest.fixture
def endpoint(user):
    user.write("garage.py", "def start_car(): ...")
    user.write("kennel.py", "def walk_dog(): ...")
    user.env["MINE_KEY"] = MINE_KEY
    with Embeddings() as endpoint:
        user.configure(endpoint.settings)
        yield endpoint


def test_meaning_and_words_both_count(user, endpoint):
    assert found(user, "automobile") == ["garage.py"]
    assert found(user, "walk") == ["kennel.py"]
    user.write("bank.py", "def count_money(): ...")
    assert found(user, "cash") == ["bank.py"]
    assert endpoint.keys == {f"Bearer {MINE_KEY}"}


def test_no_secret_or_hidden_file_is_sent(user, endpoint):
    token = "ghp_" + "a1B2" * 9
    user.write(".env", "DB_PASSWORD=hunter2hunter2")
    user.write("config.py", f"settings = '{KEY}', '{token}', 'hunter2hunter2'")
    user.write("private.py", "unmentionable")
    user.configure(f'hidden = ["private.py"]\n{endpoint.settings}')

    found(user, f"where is {KEY}")

    sent = "".join(endpoint.texts)
    assert "settings = " in sent and "where is" in sent
    assert not any(secret in sent for secret in (KEY, token, "hunter2", "unmentionable"))


def test_a_project_chooses_an_endpoint_only_if_it_is_trusted(user, endpoint):
    user.configure('embedding_model = "off"')
    user.write(".refold/config.toml", endpoint.settings)

    assert not found(user, "automobile") and not endpoint.texts
    assert opened(user, trust=True).search("automobile").hits


def test_text_is_embedded_once_across_renames_and_copies(user, endpoint):
    user.write("other.py", "pass")
    opened(user).build()
    endpoint.texts.clear()
    (user.project / "garage.py").rename(user.project / "shed.py")
    copy = shutil.copytree(user.project, user.root / "copy")

    assert found(user, "automobile", copy) == found(user, "automobile") == ["shed.py"]
    assert set(endpoint.texts) == {"automobile"}


def test_a_search_answers_by_words_while_embedding_goes_on(user, endpoint):
    endpoint.gate.clear()
    with opened(user) as index:
        early = index.search("car")
        assert early.hits and not early.embeddings and "0% is embedded" in early.note

        endpoint.gate.set()
        wait_until(lambda: index.search("automobile").hits)


@pytest.mark.parametrize(
    ("failure", "said"),
    [
        ((401, f"bad key {MINE_KEY}"), "answered 401"),
        ((200, '{"data": []}'), "one vector for each"),
    ],
)
def test_a_failing_endpoint_leaves_the_search_by_words(user, endpoint, failure, said):
    endpoint.failure = failure
    index = opened(user)

    results = index.search("car")

    assert results.hits and said in results.note and MINE_KEY not in results.note
    with pytest.raises(RefoldError, match=said):
        index.build()
    endpoint.failure = None
    index.build()
    assert index.search("automobile").hits


def test_vectors_are_made_again_when_the_model_behind_a_name_changes_size(user, endpoint):
    index = opened(user)
    index.build()
    before = found(user, "automobile")
    endpoint.padding = 100
    wait_until(lambda: index.search("automobile").hits)

    assert found(user, "automobile") == before


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ('embedding_provider = "nobody"', "line 1: 'nobody' is not an OpenAI-compatible"),
        ('embedding_provider = "openai"', "needs an embedding_model"),
    ],
)
def test_settings_that_cannot_work_are_named(user, settings, said):
    user.configure(settings)
    assert said in opened(user).search("car").note


@pytest.mark.skipif(not os.environ.get("REFOLD_TEST_EMBEDDINGS"), reason="it downloads a model")
def test_the_default_model_finds_code_that_shares_no_word_with_the_query(user):
    user.write("a.py", "def start_car(engine): ...")
    user.write("b.py", "def walk_dog(leash): ...")
    with CodeIndex.open(user.project, environment=user.env) as index:
        index.build()
        assert index.search("puppy").hits[0].path == "b.py"
        assert index.search("automobile").hits[0].path == "a.py"


def test_paid_embeddings_count_in_totals_and_budgets(user, endpoint):
    user.configure(endpoint.settings + "prices = { input = 1000000, output = 0 }\n")

    def total():
        return user.run("usage", "--json").lines[0]["total"]["cost"]

    user.run("index").expect()
    indexing = total()
    script = [Reply(calls=[ToolCall("search_code", {"query": "automobile"})]), DONE]
    run = user.ask("Go.", script, "--harness", "safe", "--max-cost", "1").expect(3)

    [charged] = user.events("service_charged")
    assert indexing > 1 and charged["service"] == "mine/synonyms" and len(run.requests) == 1
    assert total() == pytest.approx(indexing + charged["cost"], abs=0.01)
