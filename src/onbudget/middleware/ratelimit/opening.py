"""Open the bucket store that the settings ask for, when it is first needed."""

import threading

from onbudget.deadlines.timers import Clock
from onbudget.middleware.ratelimit.protocol import BucketStore
from onbudget.middleware.ratelimit.shared_buckets import SharedBuckets, shared_buckets
from onbudget.middleware.storage.folders import app_folder
from onbudget.middleware.storage.naming import Location


class LazyBucketStore:
    def __init__(self, url: str | None) -> None:
        self.url = url
        self.store: BucketStore | None = None
        self.table: SharedBuckets | None = None
        """It is kept after `store` is closed, so that the next one does not start full."""
        self._lock = threading.Lock()

    def move_to(self, location: Location) -> None:
        self._location, self.table = location, None

    def open(self, clock: Clock) -> None:
        """Set `store`, unless the app moves meanwhile. It blocks."""
        with self._lock:
            if self.store is not None:
                return
            location = self._location
            folder = app_folder(location.root, location.buckets_name)
            table = shared_buckets(folder, clock, self.table)
            store: BucketStore = table
            if self.url is not None:
                from onbudget.middleware.ratelimit.redis_buckets import RedisBuckets

                store = RedisBuckets(self.url, location.name, table)
            if location is self._location:
                self.store, self.table = store, table
            else:
                store.close()
