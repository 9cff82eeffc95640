import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold.runtime.features.search.chunks import CHUNK_LINES, chunks_of
from refold.sandbox.outline.languages import GRAMMARS
from refold.sandbox.outline.symbols import symbols_in

# In each, Dog derives from Animal, and its `speak` calls `bark`.
DOGS = {
    "a.py": "class Dog(zoo.Animal[T], metaclass=M):\n  async def speak(self):\n    self.bark()",
    "a.js": "export class Dog extends zoo.Animal {\n  speak = () => {\n    bark() } }",
    "a.ts": "class Dog implements Animal<Map<A, B>> {\n  speak(): void {\n    this.bark<T>() } }",
    "a.tsx": "class Dog extends Animal<P> {\n  speak() {\n    return <bark /> } }",
    "a.go": "type Dog struct { *zoo.Animal; age Years }\nfunc (d *Dog) speak() {\n d.bark() }",
    "a.rs": "struct Dog; impl<T> zoo::Animal<T> for Dog<T> {\n fn speak() {\n  Self::bark() } }",
    "a.java": "class Dog extends zoo.Animal<T> {\n  void speak() {\n    this.bark(); } }",
    "a.cpp": "class Dog : public zoo::Animal<T> {};\nint *Dog<T>::speak() {\n  ns::bark<T>(); }",
}


@pytest.mark.parametrize("path", DOGS)
def test_each_language_gives_its_definitions_calls_and_bases(path):
    found = [(s.kind, s.within, s.name, s.start) for s in symbols_in(path, DOGS[path].split("\n"))]

    assert found == [
        ("class", "", "Dog", 1),
        ("base", "Dog", "Animal", 1),
        ("function", "Dog", "speak", 2),
        ("call", "Dog.speak", "bark", 3),
    ]


@pytest.mark.parametrize(
    ("path", "source", "names"),
    [
        ("a.c", "typedef struct { int x; } Dog;\nchar **speak(void) { bark(); }", "Dog speak bark"),
        ("a.sh", "speak() {\n  bark -v\n}", "speak bark"),
        ("a.js", "exports.speak = function () { new Bark() }", "speak Bark"),
        ("a.py", "def speak():\n  bark()\n\n$$ not python (\n", "speak bark"),
    ],
)
def test_other_forms_and_broken_files_are_outlined_too(path, source, names):
    assert [symbol.name for symbol in symbols_in(path, source.split("\n"))] == names.split()


def test_a_chunk_is_one_definition_with_the_comments_above_it():
    lines = [
        "import os",
        "class Dog:",
        "    legs = 4",
        "    # 狗叫",
        "    @loud",
        "    def speak(self):",
        "        def inner(): ...",
        "",
        "main()",
    ]
    chunks = chunks_of(lines, symbols_in("a.py", lines))

    assert [chunk[:4] for chunk in chunks] == [
        ("text", "", 1, 1),
        ("class", "Dog", 2, 3),
        ("function", "Dog.speak", 4, 7),
        ("text", "", 9, 9),
    ]


PIECES = ["def f():", "  g(x)", "class A {", "}", "fn é() {", "// 注", "", "f() {", "x\n" * 70]


@given(st.sampled_from(GRAMMARS), st.lists(st.sampled_from(PIECES)))
def test_every_line_with_a_word_is_in_exactly_one_short_chunk(grammar, pieces):
    lines = "\n".join(pieces).split("\n")
    chunks = list(chunks_of(lines, symbols_in(f"a{grammar.suffixes.split()[0]}", lines)))

    covered = [number for chunk in chunks for number in range(chunk.start, chunk.end + 1)]
    assert len(covered) == len(set(covered))
    assert {number for number, line in enumerate(lines, 1) if line.strip("}")} <= set(covered)
    assert all(chunk.end - chunk.start < CHUNK_LINES for chunk in chunks)
