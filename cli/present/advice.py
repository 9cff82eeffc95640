"""A provider's failure in its own words, and what to do next."""

from msgspec.structs import replace

from refold.cli.present.interface_phrases import SHELL, Terms
from refold.events.types import Event, ModelFailed
from refold.events.values import Model
from refold.runtime import Answer
from refold.runtime.providers.definitions import Provider
from refold.runtime.session.models import Models


def why_it_stopped(answer: Answer, last: Event | None, models: Models, terms: Terms) -> str:
    """With advice, if what ended the turn was the provider's `last` failure."""
    if isinstance(last, ModelFailed) and last.message in answer.message:
        # The turn's message may say more than the failure's own.
        return explained(
            replace(last, message=answer.message), models.model, models.provider, terms
        )
    return answer.message


def explained(failure: ModelFailed, model: Model, provider: Provider, terms: Terms = SHELL) -> str:
    status = f" answered {failure.status}" if failure.status else ""
    said = " ".join(failure.message.split()).rstrip(".")
    return f"{provider.name}{status}: {said}. {_next_step(failure, model, provider, terms)}"


def _next_step(failure: ModelFailed, model: Model, provider: Provider, terms: Terms) -> str:
    other_model = f"or go on with another model: {terms.other_model}"
    match failure.kind:
        case "auth":
            return f"{_about_the_key(provider)}, then {terms.go_on}"
        case "quota":
            return f"Add credit or wait for the plan's limit to reset, {other_model}"
        case "rate_limit":
            minutes = round((failure.retry_after_s or 0) / 60)
            wait = f"{minutes} minutes" if minutes > 1 else "a minute"
            return f"Wait {wait} and {terms.go_on}, {other_model}"
        case "overflow":
            return "Make room with `refold compact`, or choose a larger window from `refold models`"
        case "network" if not provider.needs_key:
            return f"Check that the server is running at that address, then {terms.go_on}"
        case "network":
            return f"Check the network, HTTPS_PROXY and SSL_CERT_FILE, then {terms.go_on}"
        case "server" | "empty" | "interrupted":
            return f"{terms.try_again}, {other_model}"
        case "bad_request":
            return (
                f"Check the model ({model.id}), effort ({model.effort}) and address "
                f"({model.base_url}), then {terms.go_on}. `refold request` shows what was sent"
            )


def _about_the_key(provider: Provider) -> str:
    if provider.sign_in:
        return f"Sign in again with `refold login {provider.name}`"
    if provider.key_variables:
        return f"Check {provider.key_variables[0]} or run `refold login {provider.name}`"
    return f"Name its key's variable in the setting providers.{provider.name}.key_variable"
