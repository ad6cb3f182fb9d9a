"""`wsgi.file_wrapper`: a file as the body of a response."""

from typing import Any, Self


class FileWrapper:
    """It can seek, or Flask would read a file from its start to serve a range of it."""

    def __init__(self, filelike: Any, blksize: int = 8192) -> None:
        self.filelike, self.blksize = filelike, blksize

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        block: bytes = self.filelike.read(self.blksize)
        if not block:
            raise StopIteration
        return block

    def seekable(self) -> bool:
        return hasattr(self.filelike, "seekable") and bool(self.filelike.seekable())

    def seek(self, *position: int) -> None:
        self.filelike.seek(*position)

    def tell(self) -> int:
        return int(self.filelike.tell())

    def close(self) -> None:
        if hasattr(self.filelike, "close"):
            self.filelike.close()
