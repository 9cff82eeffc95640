import shlex

import pytest

from support.user import PROGRAM


@pytest.fixture
def installed(user):
    """Puts `refold` on the user's PATH. Returns a function that points it at a provider."""
    program = user.root / "bin" / "refold"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {shlex.join(PROGRAM)} "$@"\n')
    program.chmod(0o755)
    user.env["PATH"] = f"{program.parent}:{user.env['PATH']}"

    def use(provider):
        settings = f'[providers.deepseek]\nbase_url = "{provider.url}"\n'
        user.configure(settings)

    return use
