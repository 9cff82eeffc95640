import pytest

from refold.runtime.tools.terminal_text import PlainText
from support.approvals import call, command, turn
from support.scripted_provider import Reply, ToolCall
from support.user import KEY, shell

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


@pytest.mark.parametrize(
    ("printed", "plain"),
    [
        ("\x1b[31m\x1b[1mFAIL\x1b[22m\x1b[39m a\x1b(B\n", "FAIL a\n"),
        ("\x1b]0;title\x07\x1b]8;;http://a\x1b\\link\x1b]8;;\x1b\\", "link"),
        ("get 1%\rget 2%\r\x1b[Kget 50%\x1b[2K\x1b[1Gget 100%\ndone", "get 1%\rget 100%\ndone"),
        ("a 5%\r\nb\r\n", "a 5%\r\nb\r\n"),
        ("old\rmac\rfile\r", "old\rmac\rfile\r"),
        ("\x1b]never closed\nkept", "\x1b]never closed\nkept"),
    ],
)
def test_terminal_codes_are_removed_wherever_the_stream_is_split(printed, plain):
    for pieces in (printed, *([printed[:at], printed[at:]] for at in range(len(printed)))):
        text = PlainText()
        assert "".join(map(text.add, pieces)) + text.flush() == plain


def test_the_model_gets_plain_text_and_colour_does_not_hide_a_key(user):
    user.write("out", f"\x1b[31mFAIL\x1b[0m {KEY[:9]}\x1b[1m{KEY[9:]}\n")
    assert turn(user, shell("cat out")).results == [
        "Exit code: 0\nFAIL [masked DEEPSEEK_API_KEY]\n"
    ]


def test_the_model_is_told_when_output_is_not_utf8(user):
    user.write("gbk", "你好，世界\n".encode("gbk"))
    user.write("utf8", "你好 \ufffd\n")
    gbk, utf8, read = turn(user, shell("cat gbk", "cat utf8"), call("read", path="gbk")).results
    assert "not UTF-8" in gbk and "not UTF-8" in read and "not UTF-8" not in utf8


def test_a_requested_limit_on_output_is_kept(user):
    [result] = turn(user, command("seq 1000", max_output_tokens=25)).results
    assert len(result) < 250 and "call recall" in result and result.endswith("1000\n")


def test_a_model_that_can_see_reads_the_images_that_commands_can(user):
    user.write("a.png", PNG)
    user.write("private/b.png", PNG)
    user.write("text.png", "text")
    user.configure('hidden = ["private"]')
    names = ["$TMPDIR/copy.png", "private/b.png", "link.png", "text.png", "none.png"]
    script = [
        shell("cp a.png $TMPDIR/copy.png; ln -s private/b.png link.png"),
        Reply(calls=[ToolCall("read_image", {"path": name}) for name in names]),
        Reply(text="Done."),
    ]
    _, requests = user.work("Go.", script)

    events = user.events("tool_finished")[1:]
    assert "read_image" in [tool["name"] for tool in user.events()[0]["tools"]]
    assert requests[-1].body.count(b"data:image/png;base64,") == 1 and events[0]["images"]
    for event, said in zip(
        events[1:], ["hidden", "hidden", "not a PNG", "no readable"], strict=True
    ):
        assert said in event["note"]


def test_a_model_that_cannot_see_is_not_offered_images(user):
    user.write("a.png", PNG)
    script = [call("view_image", path="a.png"), Reply(text="Done.")]
    _, requests = user.work("Go.", script, model="deepseek/deepseek-v4-pro")
    assert b"read_image" not in requests[0].body and b"cannot see images" in requests[1].body
