"""Prometheus metrics that any worker can report for all workers.

OpenTelemetry's exporter sees one process, so a scrape would get only the worker that answered.
Here each worker counts in memory-mapped files, in prometheus-client's format, and a scrape adds
them up. A worker holds a numbered slot with a file lock. Its replacement continues in its files.
"""

import bisect
import os
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, cast

import prometheus_client
from prometheus_client.multiprocess import MultiProcessCollector

from onbudget.private_names import require
from onbudget.telemetry.metrics import BUCKETS, Labels, Metric

if sys.platform != "win32":
    import fcntl

# The public multiprocess mode needs an environment variable before the library is first imported,
# and it would also change how the app's own metrics are stored.
require("prometheus-client", (prometheus_client, "mmap_dict"))
_mmap: Any = vars(prometheus_client)["mmap_dict"]
require("prometheus-client", (_mmap, "MmapedDict mmap_key"))
require("prometheus-client", (_mmap.MmapedDict, "read_value write_value"))

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
MAX_SERIES = 5000
_FILES = {"counter": "counter", "histogram": "histogram", "min": "gauge_min", "max": "gauge_max"}


class WorkerMetrics:
    """This worker's slot in `folder`. The lock of slot N is the file `N.seat`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._lock = threading.Lock()
        self._keys: dict[tuple[object, ...], list[str]] = {}
        with self._lock_folder():
            if not self._slots_in_use():  # This is a new server, so it starts from zero.
                for file in folder.glob("*.db"):
                    file.unlink()
            slot = 0
            while not (held := _try_lock(folder / f"{slot}.seat")):
                slot += 1
            self._slot = held
            for file in folder.glob(f"gauge_*_{slot}.db"):
                file.unlink()
            self._values = {
                kind: _mmap.MmapedDict(folder / f"{name}_{slot}.db")
                for kind, name in _FILES.items()
            }

    def __call__(self, metric: Metric, value: float, labels: Labels) -> None:
        if os.getpid() != self._pid:  # A child that a handler forked.
            return
        with self._lock:
            series = (metric, *labels.items())
            keys = self._keys.get(series) or self._add_series(series, metric, labels)
            values = self._values[metric.kind]
            before = 0 if metric.kind in ("min", "max") else values.read_value(keys[0])[0]
            values.write_value(keys[0], before + value, 0.0)
            if metric.kind == "histogram":
                bucket = keys[1 + bisect.bisect_left(BUCKETS, value)]
                values.write_value(bucket, values.read_value(bucket)[0] + 1, 0.0)

    def _add_series(self, series: tuple[object, ...], metric: Metric, labels: Labels) -> list[str]:
        if len(self._keys) >= MAX_SERIES:
            series, labels = (metric,), {"otel.metric.overflow": "true"}
        family = metric.name.replace(".", "_") + ("_seconds" if metric.kind == "histogram" else "")

        def key(suffix: str, **more: str) -> Any:
            named = {name.replace(".", "_"): str(value) for name, value in labels.items()} | more
            return _mmap.mmap_key(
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
        return prometheus_client.generate_latest(self)

    def collect(self) -> Iterable[Any]:
        with self._lock_folder():
            # The counts of a worker that has ended are kept, but its gauges are left out.
            living = self._slots_in_use() | {Path(self._slot.name).stem}
            files = [
                str(file)
                for file in self._folder.glob("*.db")
                if not file.name.startswith("gauge") or file.stem.rpartition("_")[2] in living
            ]
            return list(MultiProcessCollector.merge(files))  # type: ignore[no-untyped-call]

    def _slots_in_use(self) -> set[str]:
        taken = set()
        for file in self._folder.glob("*.seat"):
            if held := _try_lock(file):
                held.close()
            else:
                taken.add(file.stem)
        return taken

    def _lock_folder(self) -> IO[bytes]:
        """Only one process may test the slots at a time, because a test locks a slot briefly."""
        return cast(IO[bytes], _try_lock(self._folder / "door", wait=True))


def holding_counts(folder: Path) -> IO[bytes]:
    """Hold a slot that counts nothing, so that the next worker does not start from zero."""
    for _ in range(100):  # A worker that tests the slot locks it briefly.
        if slot := _try_lock(folder / "supervisor.seat"):
            return slot
        time.sleep(0.002)
    raise BlockingIOError(f"another server holds {folder}")


def _try_lock(path: Path, *, wait: bool = False) -> IO[bytes] | None:
    file = path.open("ab")
    try:
        if sys.platform != "win32":
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
