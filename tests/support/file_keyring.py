"""A keyring backend in a file, so that no test touches the machine's own."""

import json
import os
from pathlib import Path

from keyring.backend import KeyringBackend
from keyring.errors import KeyringLocked

NO_KEYRING = {"PYTHON_KEYRING_BACKEND": "keyring.backends.fail.Keyring"}


def variables(path):
    """Return the environment variables that select this keyring."""
    return {
        "PYTHON_KEYRING_BACKEND": "support.file_keyring.FileKeyring",
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "TEST_KEYRING": str(path),
    }


class FileKeyring(KeyringBackend):
    priority = 0

    def get_password(self, service, username):
        return self._read().get(f"{service}/{username}")

    def set_password(self, service, username, password):
        self._write(self._read() | {f"{service}/{username}": password})

    def delete_password(self, service, username):
        self._write({k: v for k, v in self._read().items() if k != f"{service}/{username}"})

    def _read(self):
        path = Path(os.environ["TEST_KEYRING"])
        if path.with_suffix(".locked").exists():
            raise KeyringLocked
        return json.loads(path.read_text()) if path.exists() else {}

    def _write(self, entries):
        Path(os.environ["TEST_KEYRING"]).write_text(json.dumps(entries))
