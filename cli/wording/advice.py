"""A provider's failure in its own words, and what to do next."""

from refold.events.types import ModelFailed
from refold.events.values import Model
from refold.runtime.providers.rows import Provider

_OTHER_MODEL = "or go on with another model: --continue --model NAME"


def explained(failure: ModelFailed, model: Model, provider: Provider, message: str = "") -> str:
    """`message` stands in for the failure's own, if it says more."""
    status = f" answered {failure.status}" if failure.status else ""
    said = " ".join((message or failure.message).split()).rstrip(".")
    return f"{provider.name}{status}: {said}. {_next_step(failure, model, provider)}"


def _next_step(failure: ModelFailed, model: Model, provider: Provider) -> str:
    match failure.kind:
        case "auth":
            return f"{_about_the_key(provider)}, then use --continue"
        case "quota":
            return f"Add credit or wait for the plan's limit to reset, {_OTHER_MODEL}"
        case "rate_limit":
            minutes = round((failure.retry_after_s or 0) / 60)
            wait = f"{minutes} minutes" if minutes > 1 else "a minute"
            return f"Wait {wait} and use --continue, {_OTHER_MODEL}"
        case "overflow":
            return "Make room with `refold compact`, or choose a larger window from `refold models`"
        case "network" if not provider.needs_key:
            return "Check that the server is running at that address, then use --continue"
        case "network":
            return "Check the network, HTTPS_PROXY and SSL_CERT_FILE, then use --continue"
        case "server" | "empty" | "interrupted":
            return f"Use --continue to try again, {_OTHER_MODEL}"
        case "bad_request":
            return (
                f"Check the model ({model.id}), effort ({model.effort}) and address "
                f"({model.base_url}), then use --continue. `refold request` shows what was sent"
            )


def _about_the_key(provider: Provider) -> str:
    if provider.sign_in:
        return f"Sign in again with `refold login {provider.name}`"
    if provider.key_variables:
        return f"Check {provider.key_variables[0]} or run `refold login {provider.name}`"
    return f"Name its key's variable in the setting providers.{provider.name}.key_variable"
