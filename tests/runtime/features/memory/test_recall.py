import json
from pathlib import Path

import pytest

from refold.events.state import Conversation
from refold.events.store.home import Home
from refold.runtime import ModelChoice, Session
from refold.runtime.features.memory.recall import recall
from refold.runtime.features.registry import default_features
from refold.runtime.history.log import open_own
from refold.runtime.project.project import Project
from refold.runtime.session import session as core
from support.scripted_provider import Reply, ScriptedProvider
from support.user import DONE

pytestmark = pytest.mark.anyio

LABELS = json.loads((Path(__file__).parents[4] / "fixtures/memory_labels.json").read_bytes())
FACT = "Staging listens on 5433"
ASK = "Connect to staging"


def recalled(memories, prompt):
    return "\n".join(note.text for note in recall(memories, Conversation(), prompt, set()))


def sent(provider, text):
    """How many times each request held the text."""
    return [request.body.decode().count(text) for request in provider.turns]


@pytest.mark.parametrize("is_english", [True, False])
def test_most_related_prompts_recall_their_fact_and_few_others_recall_any(memories, is_english):
    memories.add_all(memories.draft(fact, scope="user") for fact, *_ in LABELS["facts"])

    facts = [row for row in LABELS["facts"] if row[0].isascii() == is_english]
    found = [fact in recalled(memories, prompt) for fact, *prompts in facts for prompt in prompts]
    noise = [p for p in LABELS["unrelated"] if p.isascii() == is_english and recalled(memories, p)]

    assert sum(found) >= 17 and len(noise) <= 2


@pytest.mark.parametrize("text", ["Answer in Chinese", "use tabs", "请用中文回答", "总是写注释"])
def test_a_general_preference_needs_no_word_of_the_prompt(memories, text):
    memories.add(text)
    memories.add("Use pnpm for the frontend")

    assert recalled(memories, "hello").endswith(f"] {text}")


def test_recall_keeps_to_its_budget(memories):
    memories.add_all(memories.draft(f"helm {n} " + "x " * 300, scope="user") for n in range(9))

    assert recalled(memories, "helm").count("helm") == 2


async def test_a_fact_is_sent_once_and_again_after_an_undo_took_it_away(user, memories):
    memories.add(FACT)
    with ScriptedProvider([DONE] * 5) as provider:
        async with user.session(provider) as session:
            await session.run("Hello")
            await session.run(ASK)
            await session.rollback("undo")
            await session.run("Hello")
            await session.run(ASK)
            copy = session.fork()
        async with user.session(provider, resume=copy.session) as session:
            await session.run(ASK)

    assert sent(provider, FACT) == [0, 1, 0, 1, 1]
    before, after = (json.loads(request.body)["input"] for request in provider.turns[-2:])
    assert after[: len(before)] == before


async def test_a_compaction_keeps_preferences_and_a_fact_that_it_removed_comes_again(
    user, memories
):
    for text in (FACT, "Helm deploys it", "Answer in Chinese"):
        memories.add(text)
    long = Reply(text="Long. " * 300)
    with ScriptedProvider([long, long, Reply(text="Summary"), DONE, DONE]) as provider:
        async with user.session(provider) as session:
            await session.run(ASK)
            await session.run("Run helm")
            await session.compact()
            await session.run("Hello")
            await session.run(ASK)

    assert sent(provider, FACT) == [1, 1, 1, 0, 1]
    assert sent(provider, "Answer in Chinese") == [1] * 5


async def test_a_forgotten_memory_is_withdrawn_once_and_a_compaction_drops_it(user, memories):
    memory = memories.add(FACT, always=True)
    long = Reply(text="Long. " * 300)
    with ScriptedProvider([long, long, DONE, Reply(text="Summary"), DONE]) as provider:
        async with user.session(provider) as session:
            await session.run(ASK)
            memories.forget(memory.id)
            await session.run(ASK)
            await session.run(ASK)
            await session.compact()
            await session.run(ASK)

    assert sent(provider, f"withdrawn saved note [{memory.id}]") == [0, 1, 1, 1, 1]
    assert sent(provider, FACT) == [1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    "setting, argument, times", [("false", None, 0), ("true", False, 0), ("false", True, 1)]
)
async def test_recall_can_be_switched_off(user, memories, setting, argument, times):
    memories.add(FACT)
    environment = user.env | {"REFOLD_MEMORY": setting}
    with ScriptedProvider([DONE]) as provider:
        choice = ModelChoice(base_url=provider.url)
        opened = Session(user.project, choice=choice, memory=argument, environment=environment)
        async with opened as session:
            await session.run(ASK)

    assert sent(provider, FACT) == [times]


async def test_work_in_a_copy_recalls_the_memories_of_the_original(user, memories):
    memories.add(FACT)
    (copy := user.root / "copy").mkdir()
    project = Project.load(home := Home(user.home), user.project, user.env).for_copy(copy)
    with ScriptedProvider([DONE] * 2) as provider:
        for memory in (False, True):
            journal, features = open_own(home, home.new_log_path()), default_features(memory=memory)
            choice = ModelChoice(base_url=provider.url)
            async with core.Session(project, journal, features, choice=choice) as session:
                await session.run(ASK)

    assert sent(provider, FACT) == [0, 1]


async def test_a_store_that_cannot_be_read_is_named_once_and_stops_no_work(user, memories):
    (memories.storage.path / "a folder").mkdir(parents=True)
    with ScriptedProvider([DONE] * 2) as provider:
        async with user.session(provider) as session:
            assert [(await session.run(ASK)).reason for _ in range(2)] == ["done"] * 2

    [warning] = user.events("warned")
    assert "memories.jsonl" in warning["text"]
