"""Explains why a turn stopped early, and what to do next."""

from msgspec.structs import replace

from refold.cli.present.fixes import Interface, error_text
from refold.events.errors import Command, Fix, RefoldError
from refold.events.types import Event, ModelFailed
from refold.events.values import Model
from refold.runtime import Answer, Session
from refold.runtime.loop.compaction import why_still_full
from refold.runtime.loop.decide import limit_reached
from refold.runtime.providers.definitions import Provider

_CONTINUE = ("continue with ", Command("--continue"))
_OTHER_MODEL = (". To try another model, use ", Command("--model", "NAME"))


def why_it_stopped(
    answer: Answer, last: Event | None, session: Session, interface: Interface
) -> str:
    """Explain an answer whose reason is not "done". `last` is the provider's last response."""
    if isinstance(last, ModelFailed) and last.message in answer.message:
        models = session.models
        failure = replace(last, message=answer.message)  # The turn's message may say more.
        return error_text(provider_error(failure, models.model, models.provider), interface)
    # The log has only the command-line wording, so the error is worked out again from the state.
    for error in (limit_reached(session.state), why_still_full(session.state)):
        if error and str(error) == answer.message:
            return error_text(error, interface)
    return answer.message


def provider_error(failure: ModelFailed, model: Model, provider: Provider) -> RefoldError:
    """Return an error that quotes the provider and suggests a fix."""
    status = f" answered {failure.status}" if failure.status else ""
    said = " ".join(failure.message.split()).rstrip(".")
    return RefoldError(f"{provider.name}{status}: {said}", *_fix(failure, model, provider))


def _fix(failure: ModelFailed, model: Model, provider: Provider) -> Fix:
    match failure.kind:
        case "auth":
            return (*_key_fix(provider), ", then ", *_CONTINUE)
        case "quota":
            return ("Add credit, change your plan or wait for its limit to reset", *_OTHER_MODEL)
        case "refused":  # Continuing would send the same prompt again.
            return ("Take the prompt back with ", Command("undo"), " and rephrase", *_OTHER_MODEL)
        case "rate_limit" if not failure.retryable:
            return (
                "Raise the limit, or shorten the context with ",
                Command("compact"),
                *_OTHER_MODEL,
            )
        case "rate_limit":
            minutes = round((failure.retry_after_s or 0) / 60)
            wait = f"{minutes} minutes" if minutes > 1 else "a minute"
            return (f"Wait {wait}, then ", *_CONTINUE, *_OTHER_MODEL)
        case "overflow":
            compact, models = Command("compact"), Command("models")
            return ("Make room with ", compact, ", or choose a larger window from ", models)
        case "network" if not provider.needs_key:
            return ("Check that the server is running at that address, then ", *_CONTINUE)
        case "network":
            return ("Check the network, HTTPS_PROXY and SSL_CERT_FILE, then ", *_CONTINUE)
        case "server" | "empty" | "interrupted":
            return ("To try again, ", *_CONTINUE, *_OTHER_MODEL)
        case "bad_request":
            settings = f"model ({model.id}), effort ({model.effort}) and address ({model.base_url})"
            sent = (". ", Command("request"), " shows what was sent")
            return (f"Check the {settings}, then ", *_CONTINUE, *sent)


def _key_fix(provider: Provider) -> Fix:
    login = Command("login", provider.name)
    if provider.sign_in:
        return ("Sign in again with ", login)
    if provider.key_command:
        return (
            f"Check the settings in providers.{provider.name}, and run its key_command by hand",
        )
    if provider.key_variables:
        return (f"Check {provider.key_variables[0]} or run ", login)
    return (f"Name the key's variable in the setting providers.{provider.name}.key_variable",)
