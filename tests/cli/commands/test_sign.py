import json
import shutil
import subprocess
import zipfile

import pytest

from refold.events.log.lines import SEAL_SIZE, HashChain
from support.team import TeamScript, delegate, says, work
from support.user import DONE, shell, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs OpenSSH")


def new_key(user, name, passphrase=""):
    key = user.home.parent / name
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", passphrase, "-f", key], check=True)
    return key, key.with_suffix(".pub").read_text().strip()


@pytest.fixture
def key(user):
    key, public = new_key(user, "key")
    user.keep("signers", f"me@example.com {public}\n")
    return key


def verify(user, session="last", *flags):
    return user.run("verify", session, "--signers", "~/signers", *flags)


def reseal(log, edit):
    """Edit a log, and give it a new hash chain."""
    chain, lines = HashChain(), edit(log.read_bytes()).splitlines(keepends=True)
    log.write_bytes(b"".join(chain.seal(line[:-SEAL_SIZE] + b"}") for line in lines))


def test_an_unsigned_cut_rewritten_or_grown_log_fails(user, key):
    user.work("Go.", [shell("echo unusual-$((6*7)) > a"), DONE])
    assert "is not signed" in verify(user).expect(1).out
    user.run("sign", "--key", key).expect()
    assert verify(user, "last", "--json").expect().lines[0]["signer"] == "me@example.com"
    log, whole = user.log, user.log.read_bytes()

    for edit, message in [
        (lambda text: text[: text.rindex(b"\n", 0, -1) + 1], "was cut"),
        (lambda text: text.replace(b'"exit_code":0', b'"exit_code":1'), "was rewritten"),
    ]:
        reseal(log, edit)
        user.run("verify").expect()
        assert message in verify(user).expect(1).out
        log.write_bytes(whole)

    user.work("More.", resume="last")
    assert "Only the first" in verify(user).expect(1).out
    for blob in filter(lambda path: path.is_file(), (user.home / "blobs").rglob("*")):
        blob.unlink()
    assert "not intact" in user.run("sign", "--key", key).expect(1).err
    user.run("delete", "last").expect()
    assert not list((user.home / "sessions").iterdir())


def test_only_an_allowed_key_and_namespace_count_and_ssh_keygen_agrees(user, key):
    user.work("Go.")
    user.run("sign", "--key", key).expect()
    public, other = key.with_suffix(".pub").read_text().strip(), new_key(user, "other")[1]
    file = user.log.with_suffix(".jsonl.sig")
    statement, armour, rest = file.read_text().partition("-----BEGIN")
    command = ["ssh-keygen", "-Y", "verify", "-n", "refold", "-I", "me@example.com"]
    files = ["-f", user.home.parent / "signers", "-s", user.keep("sig", armour + rest)]
    subprocess.run([*command, *files], input=statement.encode(), check=True)

    for signers, code, message in [
        (f"you {other}", 1, "not among the allowed"),
        (f'me valid-before="20200101" {public}', 1, "has expired"),
        (f'me namespaces="git" {public}', 1, "may not sign"),
        (public, 2, "needs a name"),
        (
            f'\ufeff# Us\r\n\r\n you {other}\r\nme namespaces="git,refold" {public} \r\n',
            0,
            "by me:",
        ),
    ]:
        user.keep("signers", signers)
        run = verify(user).expect(code)
        assert message in run.out + run.err
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    verify(user).expect()
    file.write_bytes(file.read_bytes().replace(b"events ", b"events 1"))
    assert "does not fit" in verify(user).expect(1).out
    file.write_bytes(b"\xff")
    assert "damaged" in verify(user).expect(1).out


def test_the_signature_covers_subagents_and_travels_in_an_export(user, key):
    script = TeamScript([delegate(("explorer", "Look")), DONE], {"Look": [says("Seen.")]})
    session = work(user, script)
    user.run("sign", session, "--key", key).expect()
    user.run("export", session, "-o", "../signed.refold", "--key", key).expect()
    user.run("export", session, "-o", "../later.refold").expect()
    verify(user, "../later.refold").expect(1)
    user.run("sign", "../later.refold", "--key", key).expect()

    [child] = (log for log in user.logs() if log.stem != session)
    added = json.dumps({"type": "warned", "seq": child.read_bytes().count(b"\n") + 1, "text": "x"})
    reseal(child, lambda text: text + added[:-1].encode() + b" " * (SEAL_SIZE - 1) + b"\n")
    user.run("verify", session).expect()
    assert "subagent was changed" in verify(user, session).expect(1).out

    user.env["REFOLD_HOME"] = str(user.root / "another-home")
    for name in ("signed", "later"):
        assert "Signed by me@example.com" in verify(user, f"../{name}.refold").expect().out
    user.run("import", "../signed.refold").expect()
    with zipfile.ZipFile(user.root / "signed.refold") as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(user.root / "signed.refold", "w") as new:
        for name, content in members.items():
            cut = content[: content.rindex(b"\n", 0, -1) + 1] if name == "session.jsonl" else None
            new.writestr(name, cut or content)
    assert "was cut" in verify(user, "../signed.refold").expect(1).out


def test_a_public_key_signs_through_the_agent(user, key, tmp_path_factory):
    user.work("Go.")
    socket = tmp_path_factory.mktemp("agent") / "s"
    user.env["SSH_AUTH_SOCK"] = str(socket)
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_until(socket.exists)
            subprocess.run(["ssh-add", "-q", key], env=user.env, check=True)
            key.unlink()
            user.run("sign", "--key", "~/key.pub").expect()
        finally:
            agent.terminate()
    verify(user).expect()


def test_the_setting_signs_every_run_and_export_and_hides_the_key(user, key):
    user.configure('signing_key = "~/key"\n')
    user.ask("Go.", [shell(f"cat {key} > stolen"), DONE]).expect()
    assert not user.read("stolen")
    verify(user).expect()
    user.run("undo").expect()
    verify(user).expect()
    user.run("export", "-o", "../out.refold").expect()
    verify(user, "../out.refold").expect()

    locked, _ = new_key(user, "locked", "a passphrase")
    user.env["REFOLD_SIGNING_KEY"] = str(locked)
    assert "the session was not signed" in user.ask("More.", [DONE], "--continue").expect().err
    verify(user).expect(1)
    assert "cannot sign with" in user.run("sign").expect(1).err
    assert "no key file" in user.run("sign", "--key", "absent").expect(2).err
