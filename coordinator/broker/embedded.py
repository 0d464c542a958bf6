"""Run the amqtt broker as a process: `python -m coordinator.broker.embedded PORT PASSWORD_FILE`.

It binds to loopback only, because amqtt's session handling is insecure.
"""

import asyncio
import hmac
import logging
import sys
from dataclasses import dataclass, field
from pathlib import Path

from amqtt.broker import Broker
from amqtt.plugins.base import BaseAuthPlugin
from amqtt.session import Session


class SharedPasswordAuthPlugin(BaseAuthPlugin):  # type: ignore[misc]
    """Check one shared password. amqtt's password file plugin blocks on a slow hash at each connection."""

    @dataclass
    class Config:
        password: str = field(default="", repr=False)

    async def authenticate(self, *, session: Session) -> bool:
        password = self.config.password
        return not password or hmac.compare_digest((session.password or "").encode(), password.encode())


async def run_broker(port: int, password: str) -> None:
    config = {
        "listeners": {"default": {"type": "tcp", "bind": f"127.0.0.1:{port}"}},
        "plugins": {"coordinator.broker.embedded.SharedPasswordAuthPlugin": {"password": password}},
    }
    await Broker(config).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    # amqtt logs every client that offers MQTT 5 or disconnects, which would fill the disk on a long run.
    logging.disable(logging.ERROR)
    asyncio.run(run_broker(int(sys.argv[1]), Path(sys.argv[2]).read_text()))
