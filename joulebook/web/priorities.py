"""What feedback rests on, kept for a moment between the requests that need it."""

import hashlib
import threading
import time
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from joulebook.core.feedback import JobPriority
from joulebook.watcher.books import Books
from joulebook.watcher.feedback.outlook import Outlook, job_priorities, read_outlook

# However often it is polled, working it out takes at most a twentieth of the time, or one turn in every_s.
_KEPT_PER_WORK = 20


class Reading(NamedTuple):
    outlook: Outlook
    jobs: list[JobPriority]
    encoded: bytes
    digest: str
    until_s: float


_readings: WeakKeyDictionary[Books, Reading] = WeakKeyDictionary()
_working = threading.Lock()


def current_reading(books: Books) -> Reading:
    with _working:
        began_s = time.monotonic()
        if books not in _readings or began_s >= _readings[books].until_s:
            with books.database.read() as connection:
                outlook = read_outlook(connection, books.site, time.time())
                jobs = job_priorities(connection, outlook)
            encoded, digest = encoded_jobs(jobs)
            ended_s = time.monotonic()
            kept_s = min(_KEPT_PER_WORK * (ended_s - began_s), books.site.settings.feedback.every_s)
            _readings[books] = Reading(outlook, jobs, encoded, digest, ended_s + kept_s)
        return _readings[books]


def encoded_jobs(jobs: list[JobPriority]) -> tuple[bytes, str]:
    encoded = msgspec.json.encode(jobs)
    return encoded, hashlib.sha256(encoded).hexdigest()[:32]
