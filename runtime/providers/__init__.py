"""Providers as rows of data, and the three wires that they speak."""

from refold.events.values import Wire
from refold.runtime.providers.chat import Chat
from refold.runtime.providers.messages import Messages
from refold.runtime.providers.responses import Responses
from refold.runtime.providers.wire import Dialect

DIALECTS: dict[Wire, Dialect] = {"responses": Responses(), "chat": Chat(), "messages": Messages()}
