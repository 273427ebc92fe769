"""The server's log. Writing to it never waits, and a fault that repeats cannot flood it."""

import contextlib
import logging
import queue
import threading
from collections import Counter
from collections.abc import Iterator
from logging.handlers import QueueHandler, QueueListener

MOST_WAITING_LINES = 10_000
MOST_REPEATS, WINDOW_SECONDS = 3, 60
_LAST_WORDS_SECONDS = 2


@contextlib.contextmanager
def logging_to(descriptor: int, formatter: logging.Formatter) -> Iterator[None]:
    """Sends our records, and every library's warnings, to a file descriptor that a thread of its own writes."""
    lines: queue.Queue[logging.LogRecord] = queue.Queue()
    handler, writer = LimitingHandler(lines), _Writer(lines, descriptor)
    handler.setFormatter(formatter)
    root, ours = logging.getLogger(), logging.getLogger("outrider")
    level = ours.level
    writer.start()
    root.addHandler(handler)
    ours.setLevel(logging.INFO)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        ours.setLevel(level)
        root.removeHandler(handler)
        handler.close()
        stopping = threading.Thread(target=writer.stop, daemon=True)  # it never ends if nobody reads
        stopping.start()
        stopping.join(_LAST_WORDS_SECONDS)


class LimitingHandler(QueueHandler):
    """Queues records, except a warning's repeats and those that find the queue full. It says how many it left out."""

    def __init__(self, lines: queue.Queue[logging.LogRecord]) -> None:
        super().__init__(lines)
        self._lines = lines
        self._seen: Counter[str] = Counter()  # by first line: the warnings of this window
        self._window_began_at = 0.0
        self._num_dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= MOST_WAITING_LINES:
            self._num_dropped += 1
            return
        self._report_dropped()
        if not 0 <= record.created - self._window_began_at < WINDOW_SECONDS:
            self._report_repeats()
            self._window_began_at = record.created
        if record.levelno >= logging.WARNING:
            subject = record.getMessage().partition("\n")[0]
            self._seen[subject] += 1
            if self._seen[subject] > MOST_REPEATS:
                return
        super().emit(record)

    def close(self) -> None:
        self._report_dropped()
        self._report_repeats()
        super().close()

    def _report_dropped(self) -> None:
        if self._num_dropped:
            self._say(f"{self._num_dropped:,} lines were dropped, as nobody read the log.")
            self._num_dropped = 0

    def _report_repeats(self) -> None:
        seen, self._seen = self._seen, Counter()
        for subject, count in seen.items():
            if count > MOST_REPEATS:
                self._say(f"{count - MOST_REPEATS:,} more times: {subject}")

    def _say(self, message: str) -> None:
        super().emit(logging.makeLogRecord({"msg": message}))


class _Writer(QueueListener):
    """Writes queued lines with no lock held. At exit, Python waits for those of `sys.stderr` and of each handler."""

    def __init__(self, lines: queue.Queue[logging.LogRecord], descriptor: int) -> None:
        super().__init__(lines)
        self._descriptor = descriptor

    def handle(self, record: logging.LogRecord) -> None:
        data = f"{record.getMessage()}\n".encode(errors="backslashreplace")
        # Its reader may have gone, or its disk be full. Unlike os.write, `open` gives Windows' console Unicode.
        with contextlib.suppress(OSError), open(self._descriptor, "wb", buffering=0, closefd=False) as file:
            while data and (count := file.write(data)):
                data = data[count:]
