"""Providers' errors, in the words that they use."""

import pytest

from refold.runtime.providers.failures import Failure


def failure(status, error):
    return Failure.reported({"error": error}, status)


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        *[(429, {"code": str(code), "message": "No"}, "quota") for code in range(1316, 1322)],
        (429, {"code": "1312", "message": "Busy"}, "rate_limit"),
        (403, {"code": "subscription_sharing_user_not_eligible", "message": "No"}, "quota"),
        (429, {"message": "No", "details": [{"quotaId": "GenerateRequestsPerDay"}]}, "quota"),
        (400, {"message": "API key not valid. Please pass a valid API key."}, "auth"),
        (400, {"message": "ThrottlingException: Too many tokens"}, "rate_limit"),
        (None, {"code": "invalid_prompt", "message": "No"}, "refused"),
        (None, {"code": "bio_policy", "message": "No"}, "refused"),
        (None, {"code": "cyber_policy", "message": "No"}, "refused"),
        (None, {"code": "misalignment_policy_violation", "message": "No"}, "refused"),
        (None, {"code": "data_residency_mismatch", "message": "No"}, "refused"),
        (None, {"code": "invalid_image_format", "message": "No"}, "bad_request"),
        (400, {"code": "content_filter", "message": "Filtered by Azure"}, "refused"),
    ],
)
def test_an_error_is_retried_only_if_that_can_help(status, error, kind):
    found = failure(status, error)
    assert (found.kind, found.retryable) == (kind, kind == "rate_limit")


@pytest.mark.parametrize(
    ("message", "window"),
    [
        (
            "The input token count (9) exceeds the maximum number of tokens allowed (1048575)",
            1048575,
        ),
        ("Range of input length should be [1, 129024]", 129024),
        ("Input is too long for requested model.", None),
        ("Please reduce the length of the messages or completion.", None),
        ("prompt token count of 140000 exceeds the limit of 128000", 128000),
        (
            "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
            32768,
        ),
        ("Input length 300000 exceeds the maximum allowed input length of 262144 tokens.", 262144),
    ],
)
def test_an_overflow_is_recognised_with_the_window_that_it_names(message, window):
    direct = Failure.reported([{"error": {"message": message}}], 400)  # Gemini sends a list.
    routed = failure(400, {"message": "Provider returned error", "metadata": {"raw": message}})

    for found in (direct, routed):
        assert (found.kind, found.window) == ("overflow", window) and message in found.message


def test_a_request_that_is_too_large_for_a_rate_limit_is_no_overflow_and_is_not_sent_again():
    message = "Request too large on tokens per minute: Limit 6000, Requested 9000"
    found = failure(413, {"code": "rate_limit_exceeded", "message": message})
    assert (found.kind, found.retryable) == ("rate_limit", False)


@pytest.mark.parametrize(
    ("error", "wait_s"),
    [
        ({"message": "Please try again in 41s. Visit our page."}, 41),
        ({"message": "Please try again in 1m20.5s."}, 80.5),
        ({"message": "Please try again in 250ms."}, 0.25),
        ({"message": "Please retry after 20 seconds."}, 20),
        ({"message": "Try again in 2 minutes"}, 120),
        ({"message": "Slow down", "details": [{"retryDelay": "7s"}]}, 7),
        ({"message": "Try again in a while"}, None),
    ],
)
def test_a_wait_is_taken_from_the_message(error, wait_s):
    assert failure(None, error | {"code": "rate_limit_exceeded"}).retry_after_s == wait_s
