"""`recsys serve`: the app on uvicorn."""

import gc
import logging
import os
import socket
import sys
from pathlib import Path

import uvicorn

from recsys.errors import UserError
from recsys.serving.app import create_app
from recsys.serving.guard import is_loopback
from recsys.serving.service import Service


def serve(
    bundle: str | Path,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    token: str | None = None,
    events: str | Path | None = None,
    cache_mb: int = 1024,
    max_pending: int = 64,
    copy: bool = True,
) -> None:
    """Serve until interrupted. `events` is the event log's folder: by default `BUNDLE.events`."""
    token = (token or os.environ.get("RECSYS_TOKEN", "")).strip()
    if not token and not is_loopback(host):
        raise UserError(f"--host {host} is open to other machines: set RECSYS_TOKEN to a secret")
    # Not resolved: a link must stay one, to be repointed.
    path = Path(os.path.abspath(Path(bundle).expanduser()))  # noqa: PTH100
    log = Path(events or path.parent / f"{path.name}.events").expanduser()
    if log.resolve().is_relative_to(path.resolve()):
        raise UserError(f"--events {log} is inside the bundle, and would be replaced with it")
    with _bound(host, port) as listener:
        gc.freeze()  # or a request would now and then wait for a walk over all of torch's objects
        app = create_app(Service(path, log, cache_mb, copy), token, max_pending)
        logger = logging.getLogger("recsys")
        logger.setLevel(logging.INFO)
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())
        listener.listen(2048)
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        print(f"serving {bundle} on http://{address}, events in {log}", file=sys.stderr, flush=True)
        settings = uvicorn.Config(app, log_level="warning", access_log=False, server_header=False)
        uvicorn.Server(settings).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """Before the bundle is opened, so that a port in use is told at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[
            0
        ]
        listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY by `protocol`
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot listen on {host}, port {port}: {error}") from None
    return listener
