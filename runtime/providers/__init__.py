"""Model providers, described as data, and the three wire formats that they use."""

import sys

from refold.events.values import Wire
from refold.runtime.providers.chat import Chat
from refold.runtime.providers.messages import Messages
from refold.runtime.providers.responses import Responses
from refold.runtime.providers.wire import Dialect

# Keep httpx from loading its own command line, which imports rich and adds 50 ms to every start.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]

DIALECTS: dict[Wire, Dialect] = {"responses": Responses(), "chat": Chat(), "messages": Messages()}
