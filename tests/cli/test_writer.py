"""Writing where no one reads, on real pipes and files."""

import os
import threading

import pytest

from asyncrl import output


def dropped_in(caplog):
    return sum(record.fields["lines"] for record in caplog.records)


@pytest.mark.parametrize("blocking", [True, False])
def test_an_unread_pipe_blocks_no_one_and_loses_only_the_oldest_lines(
    caplog, monkeypatch, blocking
):
    monkeypatch.setattr(output, "_PATIENCE_SECONDS", 0.01)
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    unblocked = output.Writer(writer, "pipe")
    for number in range(10_000):
        unblocked.write(b"%999d\n" % number)

    def close_when_written():
        unblocked.drain()
        os.close(writer)

    threading.Thread(target=close_when_written).start()
    with open(reader, "rb") as pipe:
        numbers = [int(line) for line in pipe]
    assert numbers == sorted(set(numbers))
    assert numbers[-1] == 9999
    assert len(numbers) < 2500  # A megabyte waits, and the pipe and the stuck write have some.
    assert dropped_in(caplog) == 10_000 - len(numbers)


def test_lines_lost_to_a_full_disk_are_counted_once_it_has_room(caplog, tmp_path):
    with (tmp_path / "log").open("ab") as file, open("/dev/full", "wb") as full:
        descriptor = os.dup(file.fileno())
        unblocked = output.Writer(descriptor, "log")
        for target, data in [(file, b"z\n"), (full, b"lost\n"), (full, b"a\nb\n"), (file, b"c\n")]:
            assert not caplog.records
            os.dup2(target.fileno(), descriptor)
            unblocked.write(data)
            unblocked.drain()
    os.close(descriptor)
    assert (tmp_path / "log").read_text() == "z\nc\n"
    assert dropped_in(caplog) == 3
