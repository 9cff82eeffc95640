from support.mcp_user import McpUser, small
from support.scripted_provider import Reply, ToolCall
from support.terminal import ENTER, terminal
from support.user import DONE


def test_servers_are_shown_restarted_and_used_from_the_terminal(tmp_path):
    user = McpUser(tmp_path)
    user.serve(s=small())
    user.write("down", "")
    script = [Reply(calls=[ToolCall("mcp__s__echo", {"text": "hi"})]), DONE]

    with terminal(user, script) as t:
        t.send("/mcp")
        t.see("s: failed")
        t.see("no database")
        (user.project / "down").unlink()
        t.send("/mcp restart s")
        t.see("s: ready, 10 tools")
        t.send("/mcp logs s")
        t.see("a banner")
        t.send("/mcp prompt s greet Ada")
        t.until(lambda: "Greet Ada." in t.caret_line)
        t.press(ENTER)
        t.choose("Yes")
        t.see("echo: hi")
        t.see("Done.")
        t.idle()
        t.leave()

    assert user.events("user_message")[0]["text"] == "Greet Ada."
