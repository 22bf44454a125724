"""What a request passes before any work is done on it: the token, the body's size, the load."""

import asyncio
import ipaddress
import itertools
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from recsys.serving.requests import MAX_BODY

MAX_WAIT = 2.0  # seconds that the oldest request may have queued before new ones are shed
MAX_UPLOAD = 30.0  # seconds for a body to arrive
_HELD_BODIES = 4 * MAX_BODY  # bytes that a lane holds at once

T = TypeVar("T")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def authorise(request: Request, token: str | None) -> None:
    if token:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        right = secrets.compare_digest(given.strip().encode("latin-1"), token.encode())
        if not right or scheme.lower() != "bearer":
            message = "send the server's token as 'Authorization: Bearer TOKEN'"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
    elif origin := request.headers.get("origin"):  # or any page in a local browser could post
        try:
            local = is_loopback(urlsplit(origin).hostname or "")
        except ValueError:
            local = False
        if not local:
            raise HTTPException(403, "Origin: a page from elsewhere needs a server with a token")


class Lane:
    """One thread, and a bounded queue before it. Use it from the event loop only."""

    def __init__(self, name: str, most: int) -> None:
        self._thread, self._most = ThreadPoolExecutor(1, name), most
        self._tickets = itertools.count()
        self._queued: dict[int, float] = {}  # since when, oldest first; the first is being served
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._queued)

    def close(self) -> None:
        self._thread.shutdown()

    async def run(self, request: Request, work: Callable[[bytes], T]) -> T:
        """`work(body)` in the thread; or a quick 503 if there is too much ahead of it."""
        if int(request.headers.get("content-length", 0)) > MAX_BODY:
            raise _too_large()
        self._admit()
        body, ticket = bytearray(), next(self._tickets)
        try:
            await self._receive(request, body)
            self._admit()
            self._queued[ticket] = time.monotonic()
            return await asyncio.wrap_future(self._thread.submit(work, bytes(body)))
        finally:
            self._bytes -= len(body)
            self._queued.pop(ticket, None)

    def _admit(self) -> None:
        waiting = next(itertools.islice(self._queued.values(), 1, None), None)
        stale = waiting is not None and time.monotonic() - waiting > MAX_WAIT
        if stale or len(self) >= self._most or self._bytes > _HELD_BODIES:
            raise _overloaded()

    async def _receive(self, request: Request, body: bytearray) -> None:
        try:
            async with asyncio.timeout(MAX_UPLOAD):
                async for piece in request.stream():
                    body += piece
                    self._bytes += len(piece)
                    if len(body) > MAX_BODY:
                        raise _too_large()
                    if self._bytes > _HELD_BODIES:
                        raise _overloaded()
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"body: it did not arrive within {MAX_UPLOAD:g} s") from None


def _too_large() -> HTTPException:
    return HTTPException(413, f"body: the limit is {MAX_BODY >> 20} MiB")


def _overloaded() -> HTTPException:
    return HTTPException(503, "the server is overloaded: try again", {"Retry-After": "1"})
