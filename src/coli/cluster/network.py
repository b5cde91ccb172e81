"""Dask's connections to a scheduler and its workers, on a thread of their own."""

import asyncio
import os
import pickle
import ssl
import threading
import time
import uuid
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from distributed.comm import connect
from distributed.core import send_recv
from distributed.protocol.serialize import ToPickle

from coli.cluster import host
from coli.cluster.access import Access
from coli.cluster.offer import Offer
from coli.errors import ColiError

CONNECT_SECONDS = 3.0
STALL_SECONDS = 5.0  # a worker that is silent for so long is left out
OPENING_SECONDS = 30.0  # the same while it loads, since imports hold its pings up
_BETWEEN_PINGS = 1.0

R = TypeVar("R")


class Lost(ColiError):
    """A worker has failed, or has refused. It is told in one sentence, and then the remedy."""


class Silent(Lost):
    """It can't be reached, as when its machine sleeps and the scheduler has yet to notice."""


class Network:
    def __init__(self, access: Access) -> None:
        self.access, self.driver = access, uuid.uuid4().hex
        self._arguments, self._process = access.connection_arguments(), os.getpid()
        self._scheduler: Any = None
        self._links: set[Link] = set()
        self._loop, self._closed, self._closing = asyncio.new_event_loop(), False, threading.Lock()
        threading.Thread(target=self._serve, name="coli-network", daemon=True).start()

    @property
    def usable(self) -> bool:
        """A forked child has no thread for it."""
        return not self._closed and os.getpid() == self._process

    def run(self, work: Coroutine[Any, Any, R]) -> Future[R]:
        if os.getpid() == self._process:
            with self._closing:
                if not self._closed:
                    return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        refused = Future[R]()
        refused.set_exception(Lost("The connection to the cluster is closed. Load the model again."))
        return refused

    async def connect(self, address: str) -> Any:
        async with asyncio.timeout(2 * CONNECT_SECONDS):  # Dask's own leaves out the handshake
            return await connect(address, CONNECT_SECONDS, **self._arguments)

    def workers(self) -> dict[str, str]:
        """Their names, by address."""
        return self.run(self._workers()).result()

    async def _workers(self) -> dict[str, str]:
        address = self.access.scheduler
        try:
            if not self._scheduler or self._scheduler.closed():
                self._scheduler = await self.connect(address)
            async with asyncio.timeout(STALL_SECONDS):
                identity = await send_recv(self._scheduler, op="identity")
        except Exception as error:
            raise ColiError(_unreachable(address, error)) from error
        if identity.get("type") != "Scheduler":
            raise ColiError(f"{address} is no scheduler. Give the address that `dask scheduler` prints.")
        return {address: str(worker["name"]) for address, worker in identity["workers"].items()}

    def link(self, address: str, name: str) -> "Link":
        self._links = {link for link in self._links if not link.lost} | {link := Link(self, address, name)}
        return link

    def close(self) -> None:
        if self.usable:
            with self._closing:
                self._closed, ending = True, asyncio.run_coroutine_threadsafe(self._end(), self._loop)
            if threading.current_thread().name != "coli-network":  # where a collection may end an engine
                with suppress(TimeoutError):
                    ending.result(CONNECT_SECONDS)

    async def _end(self) -> None:
        await asyncio.gather(*(link.leaving() for link in self._links))
        if self._scheduler:
            self._scheduler.abort()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        self._loop.call_later(0.01, self._loop.stop)

    def _serve(self) -> None:
        asyncio.set_event_loop(self._loop)
        self._loop.run_forever()
        self._loop.close()


def _unreachable(address: str, error: BaseException) -> str:
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if cause:
        return (
            f"The scheduler at {address} and this machine don't accept each other's certificates. "
            "Give both the same file, and check its age and their clocks."
        )
    return (
        f"No Dask scheduler answers at {address}. Start one with `dask scheduler`, and check the address, "
        "the firewall, and that both sides use TLS or neither does."
    )


class Link:
    """A driver's line to one worker. Calls run in order. Once it is lost, every call fails, late ones too."""

    def __init__(self, network: Network, address: str, name: str) -> None:
        self.address, self.name, self._network = address, name, network
        self.lost: str | None = None
        self._kind = Lost
        self.on_loss: Callable[[str], object] = lambda _why: None
        self.ping_seconds = float("inf")  # the shortest so far
        self._comms: list[Any] = []  # one for calls, and one for pings
        self._turn, self._opening = asyncio.Lock(), False
        self._pinging: asyncio.Task[None] | None = None

    def greet(self) -> None:
        """Connect, and make sure that the worker has the same coli."""
        self._network.access.permit(self.address)
        self._network.run(self._guarded(self._greet())).result()

    def open(self, kind: str, offer: Offer) -> Any:
        """The facts of its tenant."""
        self._opening = True
        try:
            return self._network.run(self._ask(None, "open", kind=kind, offer=ToPickle(offer))).result()
        finally:
            self._opening = False

    def call(self, method: str, *arguments: object, within: float | None = None) -> Future[Any]:
        """A method of its tenant. If that fails, or takes more than so many seconds, the link is lost."""
        return self._network.run(self._ask(within, "call", request=ToPickle((method, arguments))))

    def tell(self, method: str, *arguments: object) -> None:
        """A call that gets no reply."""
        self._network.run(
            self._ask(STALL_SECONDS, "call", request=ToPickle((method, arguments)), reply=False)
        )

    async def leaving(self) -> None:
        if not self.lost and len(self._comms) == 2:
            with suppress(OSError):
                await send_recv(self._comms[1], op="coli_leave", driver=self._network.driver, reply=False)
        self.on_loss = lambda _why: None
        self._lose("The driver has left it. Load the model again.")

    def leave(self) -> None:
        with suppress(Lost):
            self._network.run(self.leaving()).result()

    async def _greet(self) -> None:
        for _ in range(2):
            self._comms.append(await self._network.connect(self.address))
        remedy = "Install this coli beside its Dask, and start it again."
        try:
            async with asyncio.timeout(OPENING_SECONDS):
                reply = await send_recv(self._comms[0], op="run", function=pickle.dumps(host.install))
        except (ImportError, AttributeError):
            raise ColiError(f"It has no coli, or one without clusters. {remedy}") from None
        if (build := reply.get("result")) != host.BUILD:
            raise ColiError(f"It has coli {build or 'of another kind'}, and not {host.BUILD}. {remedy}")
        await self._ping()
        self._pinging = asyncio.create_task(self._keep_pinging())

    async def _ask(self, within: float | None, op: str, **message: Any) -> Any:
        async def exchange() -> Any:
            async with self._turn, asyncio.timeout(within):
                reply = await send_recv(
                    self._comms[0], op=f"coli_{op}", driver=self._network.driver, **message
                )
            if isinstance(reply, ColiError):
                raise reply
            return reply

        return await self._guarded(exchange())

    async def _ping(self) -> None:
        began, opening = time.perf_counter(), self._opening
        ping = asyncio.ensure_future(send_recv(self._comms[1], op="coli_ping", driver=self._network.driver))
        ping.add_done_callback(lambda _: ping.cancelled() or ping.exception())
        # In steps, so that a driver that was itself suspended doesn't blame its workers.
        steps = 0
        while not (await asyncio.wait([ping], timeout=_BETWEEN_PINGS))[0]:
            steps, opening = steps + 1, opening or self._opening
            if steps * _BETWEEN_PINGS >= (OPENING_SECONDS if opening else STALL_SECONDS):
                raise TimeoutError
        await ping
        self.ping_seconds = min(self.ping_seconds, time.perf_counter() - began)

    async def _keep_pinging(self) -> None:
        with suppress(Lost):
            while not self.lost:
                await self._guarded(self._ping())
                await asyncio.sleep(_BETWEEN_PINGS)

    async def _guarded(self, work: Coroutine[Any, Any, R]) -> R:
        try:
            if not self.lost:
                return await work
            work.close()
        except ColiError as error:
            self._lose(str(error))
        except TimeoutError:
            self._lose("It has stopped answering. Check that machine, its drive and the network.", Silent)
        except OSError:
            self._lose("Its connection is broken, or was refused. Check that worker and the network.", Silent)
        except Exception as error:
            self._lose(f"It failed with {error!r}. Please report this, with that worker's log.")
        raise self._kind(self.lost)

    def _lose(self, why: str, kind: type[Lost] = Lost) -> None:
        if not self.lost:
            self.lost, self._kind = why, kind
            self.on_loss(why)
        for comm in self._comms:
            comm.abort()
