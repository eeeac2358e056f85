"""The room that a store takes."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path


def bytes_on_disk(directory: str) -> int:
    """A file with several hard links counts once."""
    blocks = {}
    for folder, _, names in os.walk(directory):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # merged meanwhile
                status = Path(folder, name).stat()
                blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())


@contextlib.contextmanager
def watching_the_disk(directory: str, seconds: float) -> Iterator[list[int]]:
    """Gives a list, to which a thread adds the directory's size every so many seconds."""
    sizes, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(seconds):
            sizes.append(bytes_on_disk(directory))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()
