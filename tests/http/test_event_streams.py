"""The scanner against streams whose content is known, cut at random places."""

import random
import tracemalloc

from onbudget.http.event_streams import EventScanner

NAMES = {b"event: ping": True, b"event:ping": True, b"event:  ping": False, b"event: pings": False}
NAMES |= {b"event": False, b"event: ping" + b" " * 30: False, b"event: delta": False}
DATA = [b"data: x", b"data:x", b"data:  ", b"data: event: ping", b"data: " + b"\x0b\x85:" * 40]
NOTHING = [b":", b": data: x", b"data", b"data:", b"data: ", b"id: 1", b"datas: x", b" data: x"]


def random_stream(rng):
    """The bytes, and the position of each byte that completes some content."""
    stream, ends = rng.choice([b"", b"\xef\xbb\xbf"]), []
    for _ in range(rng.randint(1, 8)):
        lines = rng.choices([*NAMES, *DATA, *NOTHING], k=rng.randint(0, 4))
        for line in [*lines, b""]:
            stream += line
            end = len(stream)
            # An LF straight after a CR would be one line ending, and not two.
            stream += rng.choice([b"\r", b"\r\n", b"\n"][: 2 if stream.endswith(b"\r") else 3])
        is_ping = [False, *(NAMES[line] for line in lines if line in NAMES)][-1]
        if set(lines) & set(DATA) and not is_ping:
            ends.append(end)
    return stream + rng.choice([b"", b"data: unfinished"]), ends


def test_content_is_found_in_exactly_the_pieces_that_complete_it():
    rng, found = random.Random(13), 0
    for _ in range(1500):
        stream, ends = random_stream(rng)
        scanner, start, most = EventScanner(), 0, rng.choice([1, 3, 20, 500])
        while start < len(stream):
            stop = start + rng.randint(0, most)
            expected = any(start <= end < stop for end in ends)
            assert scanner.feed(stream[start:stop]) == expected, (stream, start, stop)
            start, found = stop, found + expected
    assert found > 1000


def test_a_line_with_no_end_is_not_kept():
    scanner, piece = EventScanner(), b"data: " * 2000
    tracemalloc.start()
    try:
        assert not any(scanner.feed(piece) for _ in range(200))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1_000_000 and scanner.feed(b"\n\n")
