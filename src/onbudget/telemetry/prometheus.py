"""Metrics that any worker can report for all.

OpenTelemetry's exporter knows one process, so a scrape would get whichever worker answered.
Here each worker counts in memory-mapped files, in prometheus-client's format, and a scrape adds
them up. A worker holds a numbered seat by a file lock, and its successor counts on in its files.
"""

import bisect
import itertools
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from prometheus_client import generate_latest
from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.multiprocess import MultiProcessCollector

from onbudget.telemetry.metrics import BUCKETS, Labels, Metric

if sys.platform != "win32":
    import fcntl

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
MAX_SERIES = 5000
_FILES = {"counter": "counter", "histogram": "histogram", "min": "gauge_min", "max": "gauge_max"}


class WorkerMetrics:
    """This worker's seat in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._lock = threading.Lock()
        self._keys: dict[tuple[object, ...], list[str]] = {}
        with self._doorway():
            if not self._seated():  # A new server, which starts from zero.
                for file in folder.glob("*.db"):
                    file.unlink()
            for seat in itertools.count():
                if held := _try_lock(folder / f"{seat}.seat"):
                    self._seat = held
                    break
            for file in folder.glob(f"gauge_*_{seat}.db"):
                file.unlink()
            self._values: dict[str, Any] = {
                kind: MmapedDict(folder / f"{name}_{seat}.db")  # type: ignore[no-untyped-call]
                for kind, name in _FILES.items()
            }

    def __call__(self, metric: Metric, value: float, labels: Labels) -> None:
        if os.getpid() != self._pid:  # A child that a handler forked.
            return
        with self._lock:
            series = (metric, *labels.items())
            keys = self._keys.get(series) or self._add_series(series, metric, labels)
            values = self._values[metric.kind]
            if metric.kind in ("min", "max"):
                values.write_value(keys[0], value, 0.0)
                return
            values.write_value(keys[0], values.read_value(keys[0])[0] + value, 0.0)
            if metric.kind == "histogram":
                bucket = keys[1 + bisect.bisect_left(BUCKETS, value)]
                values.write_value(bucket, values.read_value(bucket)[0] + 1, 0.0)

    def _add_series(self, series: tuple[object, ...], metric: Metric, labels: Labels) -> list[str]:
        if len(self._keys) >= MAX_SERIES:
            series, labels = (metric,), {"otel.metric.overflow": "true"}
        family = metric.name.replace(".", "_") + ("_seconds" if metric.kind == "histogram" else "")

        def key(suffix: str, **more: str) -> str:
            named = {name.replace(".", "_"): str(value) for name, value in labels.items()} | more
            return mmap_key(
                family, family + suffix, [*named], [*named.values()], metric.description
            )

        if metric.kind == "histogram":
            keys = [key("_sum"), *(key("_bucket", le=str(le)) for le in (*BUCKETS, "+Inf"))]
        else:
            keys = [key("_total" if metric.kind == "counter" else "")]
        for each in keys:
            self._values[metric.kind].read_value(each)  # Empty buckets are reported too.
        return self._keys.setdefault(series, keys)

    def scrape(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterable[Any]:
        with self._doorway():
            # A worker that has gone keeps its counts, but no longer has a say in the gauges.
            living = self._seated() | {Path(self._seat.name).stem}
            files = [
                str(file)
                for file in self._folder.glob("*.db")
                if not file.name.startswith("gauge") or file.stem.rpartition("_")[2] in living
            ]
            return list(MultiProcessCollector.merge(files))  # type: ignore[no-untyped-call]

    def _seated(self) -> set[str]:
        taken = set()
        for file in self._folder.glob("*.seat"):
            if held := _try_lock(file):
                held.close()
            else:
                taken.add(file.stem)
        return taken

    def _doorway(self) -> IO[bytes]:
        """One at a time, since looking at a seat takes it for a moment."""
        file = (self._folder / "door").open("ab")
        if sys.platform != "win32":
            fcntl.flock(file, fcntl.LOCK_EX)
        return file


@contextmanager
def holding_counts(folder: Path) -> Iterator[None]:
    """Take a seat that counts nothing, so that the next worker does not start from zero."""
    for _ in range(100):  # A worker that looks at the seat takes it for a moment.
        if seat := _try_lock(folder / "supervisor.seat"):
            with seat:
                yield
            return
        time.sleep(0.002)
    raise BlockingIOError(f"another server holds {folder}")


def _try_lock(path: Path) -> IO[bytes] | None:
    file = path.open("ab")
    try:
        if sys.platform != "win32":
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
