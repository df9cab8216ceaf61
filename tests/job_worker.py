"""A worker process for the jobs tests. It squares numbers, and a negative one kills it."""

import asyncio
import os
import sys

import asyncrl


async def square(number):
    if number < 0:
        os._exit(1)
    await asyncio.sleep(0.03)
    return number * number


async def main():
    async with asyncrl.connect(sys.argv[1]) as client:
        await client.jobs("squares").work(square, concurrency=4)


if __name__ == "__main__":
    asyncio.run(main())
