"""Makes threads take turns with a streamed model, so that the device holds one call's blocks and not each thread's.

A plain lock would hang a `forward` that hands its blocks to threads of its own and waits for them. So a thread waits
only while blocks keep being used. After that the calls run side by side, which is right but takes more memory.
"""

import collections
import threading

PATIENCE = 2.0  # seconds in which no block is used


class Callers:
    """The threads that want to call the blocks of one order, in the order in which they came."""

    def __init__(self) -> None:
        self.progress = 0  # rises whenever a block is used
        self._queue = collections.deque[int]()
        self._changed = threading.Condition()

    def await_turn(self) -> None:
        """Join the queue and wait to be first. A thread in front that uses no block in time loses its place."""
        thread = threading.get_ident()
        with self._changed:
            if thread not in self._queue:  # Ctrl-C may have left it there
                self._queue.append(thread)
            while thread in self._queue and self._queue[0] != thread:
                before = self._queue[0], self.progress
                timed_out = not self._changed.wait(PATIENCE)
                if timed_out and self._queue and before == (self._queue[0], self.progress):
                    self._queue.popleft()
                    self._changed.notify_all()

    def leave(self) -> None:
        """Leave the queue, and wake the threads behind."""
        with self._changed:
            if threading.get_ident() in self._queue:
                self._queue.remove(threading.get_ident())
                self._changed.notify_all()
