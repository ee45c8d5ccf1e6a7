"""Ending every rank when one has failed, so that a job never hangs in a collective.

Each rank keeps a connection to rank 0, served by a background thread. Death shows as a closed connection, not as
silence, so a healthy rank that holds the GIL for minutes is never mistaken for a dead one. No signal handler is
installed, and the main thread is left alone.
"""

import ipaddress
import json
import os
import secrets
import select
import socket
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any, NoReturn

import torch.distributed as dist

from rollout.ranks.activity import activity, describe

_BEAT_SECONDS = 0.5
_UNREACHABLE_MS = 40_000  # how long a node may leave our packets unanswered
_started = False


def start_watchdog() -> None:
    """Starts the watchdog, which then serves the process for the rest of its life. The first call is collective."""
    global _started
    if not _started and dist.is_initialized() and dist.get_world_size() > 1:
        _started = True
        Watchdog(dist.get_rank(), _connect())


def _connect() -> dict[int, socket.socket]:
    """Connects rank 0 to every other rank, and returns this rank's sockets. Rank 0 listens only until all have come."""
    invitation: list[Any] = [None]
    addresses: list[Any] = [None] * dist.get_world_size()
    is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(len(addresses))
    master = os.environ.get("MASTER_ADDR", socket.gethostname())
    dist.all_gather_object(addresses, "127.0.0.1" if is_one_node else _address_towards(master))
    if dist.get_rank():
        dist.broadcast_object_list(invitation)
        address, token = invitation[0]
        link = socket.create_connection(address, timeout=60)
        link.sendall(token + dist.get_rank().to_bytes(4))
        return {0: link}
    host = _address_for(addresses)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family, backlog=dist.get_world_size()) as server:
        token = secrets.token_bytes(16)
        links: dict[int, socket.socket] = {}
        dist.broadcast_object_list([(server.getsockname()[:2], token)])
        server.settimeout(60)
        while len(links) < dist.get_world_size() - 1:
            link, _ = server.accept()
            greeting = link.recv(20, socket.MSG_WAITALL) if select.select([link], [], [], 10)[0] else b""
            if secrets.compare_digest(greeting[:16], token):
                links[int.from_bytes(greeting[16:])] = link
    return links


def _address_for(addresses: list[str]) -> str:
    """Chooses rank 0's address, from the addresses through which the ranks reach the launcher's master.

    A machine's own name often resolves to loopback. Rank 0 then takes the address through which it reaches another
    node.
    """
    outside = [address for address in addresses if not ipaddress.ip_address(address).is_loopback]
    return _address_towards(outside[0]) if outside and addresses[0] not in outside else addresses[0]


def _address_towards(host: str) -> str:
    family, *_, address = socket.getaddrinfo(host, 1)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # only picks a route: nothing is sent
        return probe.getsockname()[0]


class Watchdog:
    def __init__(self, rank: int, links: dict[int, socket.socket]) -> None:
        self._rank, self._links = rank, links
        self._unread = dict.fromkeys(links, b"")
        self._states: dict[int, dict[str, Any]] = {}
        self._moved: dict[int, float] = {}  # when each rank was last seen to make progress
        self._heard: dict[int, float] = {}
        self._lock = threading.Lock()
        for link in links.values():
            link.setblocking(False)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREACHABLE_MS)
        os.register_at_fork(after_in_child=self._close_links)
        # It runs when this process ends, and in no child. A rank that `multiprocessing` has forked skips `atexit`.
        Finalize(None, self._leave, exitpriority=100)
        activity.report = self._report
        threading.Thread(target=self._watch, name="volley-watchdog", daemon=True).start()

    def _close_links(self) -> None:
        """Closes the sockets in a forked worker, such as a data loader's, so that a rank's death still shows."""
        for link in self._links.values():
            link.close()

    def _watch(self) -> None:
        while self._links:
            hang_ups = select.poll()  # a scheduler may end this rank within a beat of another's death
            for link in self._links.values():
                hang_ups.register(link, select.POLLRDHUP)
            hang_ups.poll(1000 * _BEAT_SECONDS)
            with self._lock:
                self._note(self._rank, activity.state())
                for peer in list(self._links):
                    self._read(peer)
                self._send({"state": self._states[self._rank]})
                if stall := self._stall():
                    self._fail(stall)

    def _report(self) -> None:
        with self._lock:
            self._send({"state": activity.state()})

    def _read(self, peer: int) -> None:
        closed = False
        try:
            while received := self._links[peer].recv(1 << 16):
                self._unread[peer] += received
            closed = True
        except OSError as error:
            closed = not isinstance(error, BlockingIOError)
        *lines, self._unread[peer] = self._unread[peer].split(b"\n")
        for message in map(json.loads, lines):
            if "failure" in message:
                self._fail(message["failure"])
            if "left" in message:
                self._states.pop(peer, None)
                self._links.pop(peer).close()
                return
            self._note(peer, message["state"])
        if closed:
            phase = self._states.get(peer, {}).get("phase")
            self._fail(f"rank {peer} was killed or cut off" + (f" during {phase}" if phase else ""))

    def _note(self, rank: int, state: dict[str, Any]) -> None:
        if self._states.get(rank, {}).get("ticks") != state["ticks"]:
            self._moved[rank] = time.monotonic()
        self._states[rank], self._heard[rank] = state, time.monotonic()

    def _stall(self) -> str | None:
        states, now = self._states, time.monotonic()
        stuck = {
            rank: state
            for rank, state in states.items()
            if state["phase"] and now - self._moved[rank] > state["timeout"]
        }
        stalled = [rank for rank, state in stuck.items() if not state["collective"]]
        # In a collective, a rank may only be waiting for one that is slow. Rank 0 sees whether all are stuck. The
        # others cannot, so they step in only when rank 0, stuck itself, has also fallen silent.
        if not stalled and len(stuck) == len(states):
            if self._rank == 0:
                least = min(state["ticks"] for state in stuck.values())
                stalled = [rank for rank, state in stuck.items() if state["ticks"] == least]
            elif self._is_silent(0):
                stalled = [0]
        if not stalled:
            return None
        state = stuck[stalled[0]]
        ranks = " or ".join(map(str, sorted(stalled)))
        return f"rank {ranks} made no progress in {state['phase']} for {state['timeout']:g} s (`stall_timeout`)"

    def _is_silent(self, rank: int) -> bool:
        return rank in self._states and time.monotonic() - self._heard[rank] > self._states[rank]["timeout"]

    def _send(self, message: dict[str, Any]) -> None:
        for link in self._links.values():
            with suppress(OSError):  # reading will tell what became of the peer
                link.sendall(json.dumps(message).encode() + b"\n")

    def _fail(self, cause: str) -> NoReturn:
        self._send({"failure": cause})
        os.write(2, f"Volley is stopping rank {self._rank}, because {cause}.\n".encode(errors="replace"))
        time.sleep(_BEAT_SECONDS * 2)  # the launcher kills all ranks when one exits, so let them report first
        os._exit(1)  # the main thread may be inside a collective that will never return

    def _leave(self) -> None:
        uncaught = getattr(sys, "last_value", None) or sys.exception()  # in a forked rank it is still on its way up
        if isinstance(uncaught, SystemExit):  # torch's launcher passes an error on as a `SystemExit`
            uncaught = uncaught.__context__ if uncaught.code else None
        with self._lock:
            if cause := describe(uncaught) if uncaught else activity.error:
                self._fail(f"rank {self._rank} raised {cause}")
            self._send({"left": True})
            for link in self._links.values():
                # Closing with unread data would reset the connection, and lose the last message.
                with suppress(OSError):
                    link.recv(1 << 20)
            self._links = {}
