"""Opt-in: set REFOLD_TEST_LLAMA_URL to a local llama.cpp server. See docs/contributing.md."""

import os

import pytest

from support.rules import WIRES

URL = os.environ.get("REFOLD_TEST_LLAMA_URL")
pytestmark = pytest.mark.skipif(not URL, reason="REFOLD_TEST_LLAMA_URL is not set")


@pytest.mark.parametrize("wire", WIRES)
def test_a_real_server_answers_and_its_cache_hits_after_a_resume(user, wire):
    options = ("--base-url", URL, "--transport", wire, "--mode", "json")
    first = user.run(*options, "-p", "Say hello in three words.").lines[-1]
    second = user.run("--continue", *options, "-p", "Now say goodbye.").lines[-1]

    assert first["text"] and second["text"]
    assert second["usage"]["input"] > first["usage"]["input"] > 0
    assert second["usage"]["cache_read"] >= 0.95 * first["usage"]["input"]
