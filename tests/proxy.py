"""A TCP proxy on loopback, for breaking connections on purpose."""

import asyncio
import contextlib


class Proxy:
    def __init__(self, address):
        self._port = int(address.rpartition(":")[2])
        self._links = set()
        self._tasks = set()
        self.refusing = False
        self.seen = bytearray()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.address = f"tcp://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        self.refusing = True
        self.cut()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def cut(self):
        for link in list(self._links):
            for writer in link.writers:
                writer.transport.abort()

    def swallow(self, *directions):
        """Today's connections stay open, but lose what travels "up", "down" or both."""
        for link in self._links:
            link.swallowed |= set(directions or ("up", "down"))

    async def _accept(self, reader, writer):
        self._tasks.add(task := asyncio.current_task())
        task.add_done_callback(self._tasks.discard)
        link = _Link([writer])
        self._links.add(link)
        with contextlib.suppress(OSError):
            if not self.refusing:
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
                link.writers.append(far_writer)
                await asyncio.gather(
                    self._pump(link, "up", reader, far_writer),
                    self._pump(link, "down", far_reader, writer),
                )
        self._links.discard(link)
        writer.transport.abort()

    async def _pump(self, link, direction, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                self.seen += data[: max(0, (1 << 20) - len(self.seen))]
                if direction not in link.swallowed:
                    writer.write(data)
                    await writer.drain()
        if direction not in link.swallowed:
            writer.transport.abort()


class _Link:
    def __init__(self, writers):
        self.writers = writers
        self.swallowed = set()
