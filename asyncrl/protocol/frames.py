"""The two messages of a model call. Each is one frame: a fixed header, then bytes.

Every other message starts with a msgpack list, so the first byte tells them apart.
"""

import struct
from typing import Any

import msgspec

from asyncrl.errors import Error, RequestError, to_failure
from asyncrl.nests.codec import Frame, Frames, pack
from asyncrl.nests.plans import Plan
from asyncrl.protocol.routes import Slots, Table

CALL = 1
ANSWER = 2

NUMBER = struct.Struct("<Q")
"""An ack, or an offset or a length in shared memory."""

CALL_HEADER = struct.Struct("<BBBxIQqqII")
"""CALL, flags, route slot, rows, id, floor, pin or -1, number of acks, bytes of definition.

After it come the acks, the definition, any tickets, and the rows.
"""
WHOLE = 1
"""The rows are one call: they run on one version, and fail together."""
APART = 2
"""The caller's last row failed, so this row should run in a batch of its own."""
SHARED = 4
"""The rows are in shared memory, and the frame has the offset and length of each run of them."""
PASTS = 8
"""The rows have pasts, so the frame has tickets: their count, and then that many numbers."""

NO_PAST = 0
"""The ticket that an episode's first step goes on from."""
MOST_DROPPED = 1024
"""How many more tickets a message may drop than it makes."""

_PART_HEADER = struct.Struct("<B?BxIQqIQ")
"""ANSWER, failed, layout slot, rows, id, version, bytes of definition, bytes of rows."""


class Part(msgspec.Struct, gc=False):
    """The outcome of consecutive rows of a call. An answer lists these in order."""

    rows: int
    version: int
    plan: Plan | None
    """How to read the payload. None if the rows failed, and the payload is then the error."""
    payload: Any

    @classmethod
    def failed(cls, rows: int, version: int, error: Error) -> "Part":
        return cls(rows, version, None, pack(to_failure(error)))


class TicketNumbers(msgspec.Struct, frozen=True):
    """A message lists each row's parent and child in turn, and then the dropped tickets."""

    parents: tuple[int, ...]
    children: tuple[int, ...]
    dropped: tuple[int, ...]


def pack_tickets(numbers: list[int]) -> bytes:
    return struct.pack(f"<{1 + len(numbers)}Q", len(numbers), *numbers)


def read_tickets(frame: Frame, start: int, rows: int) -> tuple[TicketNumbers, int]:
    """The tickets that begin at `start`, and where they end."""
    try:
        (count,) = NUMBER.unpack_from(frame, start)
        if not 2 * rows <= count <= 3 * rows + MOST_DROPPED:
            raise RequestError(f"{count:,} tickets do not fit {rows:,} rows")
        numbers = struct.unpack_from(f"<{count}Q", frame, start + NUMBER.size)
    except struct.error:
        raise RequestError("the tickets are cut short") from None
    pairs = numbers[: 2 * rows]
    tickets = TicketNumbers(pairs[::2], pairs[1::2], numbers[2 * rows :])
    return tickets, start + NUMBER.size * (1 + count)


def answer_chunks(number: int, parts: list[Part], layouts: Slots) -> Frames:
    """The pieces of an answer. Joined, they are its frame."""
    chunks: Frames = []
    for part in parts:
        plan = part.plan
        slot, definition = layouts[plan.description] if plan else (0, b"")
        fields = part.rows, number, part.version, len(definition), len(part.payload)
        chunks += _PART_HEADER.pack(ANSWER, not plan, slot, *fields), definition, part.payload
    return chunks


def answered_id(head: Frame) -> int:
    """The id of the call, from the start of its answer."""
    number: int = _PART_HEADER.unpack_from(head)[4]
    return number


def read_answer(frame: Frame, layouts: Table[Plan]) -> tuple[int, list[Part]]:
    """The id of the call, and its parts."""
    parts = []
    end = 0
    while end < len(frame):
        try:
            _, failed, slot, rows, number, version, defined, size = _PART_HEADER.unpack_from(
                frame, end
            )
        except struct.error:
            raise RequestError("an answer is cut short") from None
        start = end + _PART_HEADER.size + defined
        end = start + size
        if defined:
            layouts.define(slot, frame[start - defined : start])
        plan = None if failed else layouts[slot]
        parts.append(Part(rows, version, plan, frame[start:end]))
    return number, parts
