"""The coordinator of a federated run: its state machine, methods, model export, storage and MQTT service."""

import sys

# An agent-only install on an older Python includes this package, whose other modules use Python 3.14 syntax.
if sys.version_info < (3, 14):
    raise ImportError(
        f"Covey's coordinator needs Python 3.14, and this is {sys.version_info.major}.{sys.version_info.minor}, which "
        "runs only the agent and the key holder. Create an environment with `python3.14 -m venv`, and run "
        '`pip install ".[coordinator]"` with it in a clone of Covey.'
    )
