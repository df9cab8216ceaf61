"""Carrying frames: over ZeroMQ between processes, and through memory inside one."""

from collections.abc import Callable
from typing import Any, TypeAlias

from asyncrl.nests.codec import Frames
from asyncrl.transport.addresses import Address
from asyncrl.transport.listener import SocketListener
from asyncrl.transport.memory import MemoryListener, MemorySocket
from asyncrl.transport.plain_dealer import PlainDealer
from asyncrl.transport.secret import Keys
from asyncrl.transport.sockets import BlockingDealer
from asyncrl.transport.watched import Dealer, Subscriber

Listener: TypeAlias = SocketListener | MemoryListener
BlockingSocket: TypeAlias = BlockingDealer | PlainDealer
Subscription: TypeAlias = Subscriber | MemorySocket


def listen(
    address: Address,
    broadcast: Address | None,
    keys: Keys | None,
    receive: Callable[[Any, Frames], None],
    subscribed: Callable[[bytes], None],
    insecure: bool = False,
) -> Listener:
    """A server's sockets. Its `receive` is `Reception.receive`."""
    if address.in_process:
        return MemoryListener(address, receive, subscribed)
    return SocketListener(address, broadcast, keys, receive, subscribed, insecure)


def dial(
    address: Address,
    keys: Keys | None,
    receive: Callable[[Frames], None],
    linked: Callable[[bool], None],
) -> Dealer | MemorySocket:
    """A client's socket. Its `receive` is `ClientSession.receive`."""
    if address.in_process:
        return MemorySocket(address, receive, linked)
    return Dealer(address, keys, receive, linked)


def dial_blocking(
    address: Address, keys: Keys | None, receive_seconds: float, send_seconds: float
) -> BlockingSocket:
    """For a thread without a loop. The seconds are the longest that each may block."""
    if keys:
        return BlockingDealer(address, keys, receive_seconds)
    return PlainDealer(address, receive_seconds, send_seconds)


def subscribe(
    address: Address, keys: Keys | None, receive: Callable[[Frames], None]
) -> Subscription:
    if address.in_process:
        return MemorySocket(address, receive)
    return Subscriber(address, keys, receive)
