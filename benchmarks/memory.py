"""How well memories are recalled, and what recall adds to a prompt."""

import json
import random
import statistics
import tempfile
import time
from pathlib import Path

from refold.events.state import Conversation
from refold.runtime.features.memory.recall import recall
from refold.runtime.memory import Memories

LABELS = json.loads((Path(__file__).parents[1] / "fixtures/memory_labels.json").read_bytes())
FACTS = [fact for fact, *_ in LABELS["facts"]]
ASKED = [(prompt, fact) for fact, *prompts in LABELS["facts"] for prompt in prompts]


def recalled(memories, prompt):
    text = "".join(note.text for note in recall(memories, Conversation(), prompt, set()))
    return {fact for fact in FACTS if fact in text}


def quality(memories):
    for language, is_english in (("English", True), ("Chinese and mixed", False)):
        found = [(f, recalled(memories, p)) for p, f in ASKED if f.isascii() == is_english]
        unrelated = [p for p in LABELS["unrelated"] if p.isascii() == is_english]
        print(
            f"{language}: found {sum(fact in got for fact, got in found)} of {len(found)},",
            f"with {sum(len(got - {fact}) for fact, got in found)} other facts;",
            f"{sum(not recalled(memories, p) for p in unrelated)} of {len(unrelated)} unrelated",
            "prompts recall nothing",
        )


def filler(count):
    """Words of the labelled facts among rarer ones, so that every prompt has many candidates."""
    rng = random.Random(0)
    words = " ".join(FACTS).split()
    for number in range(count):
        yield " ".join([*rng.choices(words, k=6), f"item{number}", f"w{rng.randrange(2000)}"])


def ms(work):
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def speed(memories):
    first = ms(lambda: recalled(memories, ASKED[0][0]))
    times = [ms(lambda prompt=prompt: recalled(memories, prompt)) for prompt, _ in ASKED * 3]
    long = ms(lambda: recalled(memories, " ".join(FACTS) * 1000))
    added = []
    adding = ms(lambda: added.append(memories.add("One more fact")))
    forgetting = ms(lambda: memories.forget(added[0].id))
    print(
        f"{len(memories.all()):,} memories: first recall {first:.0f} ms;",
        f"recall {statistics.median(times):.1f} ms (median),",
        f"{max(times):.1f} ms at worst, {long:.1f} ms for a prompt that repeats every fact;",
        f"add {adding:.0f} ms; forget {forgetting:.0f} ms",
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        memories = Memories(folder, environment={"REFOLD_HOME": f"{folder}/home"})
        memories.add_all(memories.draft(text, scope="project") for text in FACTS)
        speed(memories)
        quality(memories)
        more = filler(10_000 - len(FACTS))
        memories.add_all(memories.draft(text, scope="project", always=False) for text in more)
        speed(memories)


if __name__ == "__main__":
    main()
