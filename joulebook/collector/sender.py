"""Sends the spool's batches to the watcher, oldest first, on a thread of its own."""

import logging
import random
import threading
import time
from collections.abc import Callable, Sequence

import msgspec

from joulebook.collector.spool import Spool, node_tag
from joulebook.core import wire
from joulebook.core.codec import VERSION, decode_block, encode_block
from joulebook.core.errors import InputError, JoulebookError
from joulebook.core.nodes import NodeInfo
from joulebook.core.samples import Block, in_cluster_named
from joulebook.core.units import HOUR_S
from joulebook.io.backoff import Seldom, backoff_s
from joulebook.io.remote import WatcherClient, WatcherError

log = logging.getLogger(__name__)

FIRST_BACKOFF_S = 0.5
MAX_BACKOFF_S = 30.0
FLUSH_WAIT_S = 5.0

OnInstructions = Callable[[Sequence[wire.Instruction]], None]


def retry_wait_s(failures: int) -> float:
    """It is partly random, so that a cluster does not come back all at once."""
    return backoff_s(failures, FIRST_BACKOFF_S, MAX_BACKOFF_S) * random.uniform(0.25, 1)


class Sender:
    """A destination for the collector's loop. Its thread calls `more_headers` and `on_instructions` per batch."""

    def __init__(
        self,
        spool: Spool,
        client: WatcherClient,
        on_instructions: OnInstructions | None = None,
        more_headers: Callable[[], dict[str, str]] = dict,
    ) -> None:
        self._more_headers = more_headers
        self._spool = spool
        self._client = client
        self._on_instructions = on_instructions
        self._work, self._closing = threading.Event(), threading.Event()
        self._failures = 0
        self._node: NodeInfo | None = None
        self._warnings, self._clock_warnings = Seldom(600, most=10), Seldom(HOUR_S)
        self._thread = threading.Thread(target=self._send_until_closed, name="sender", daemon=True)
        self._thread.start()

    def write(self, block: Block) -> None:
        self._node = block.node
        try:
            self._spool.add(encode_block(block), block.node.name)
        except InputError as error:
            if self._warnings.due(str(error)):
                log.warning("a batch is dropped, because the watcher would refuse it: %s", error)
        self._work.set()

    def close(self) -> None:
        """Tries once more, for a few seconds at most. What is left stays in the spool."""
        self._closing.set()
        self._work.set()
        self._thread.join(FLUSH_WAIT_S)
        if left := len(self._spool):
            log.warning("batches that wait in %s for the next start: %d", self._spool.folder, left)

    def _send_until_closed(self) -> None:
        while True:
            self._work.clear()
            is_last = self._closing.is_set()
            try:
                self._send_all()
            except Exception as error:  # Whatever it is, the batches are kept and this thread must go on.
                self._failures += 1
                if self._warnings.due(str(error)):
                    trace = not isinstance(error, JoulebookError | OSError)
                    log.warning("batches wait in the spool: %s", error, exc_info=trace)
                if not is_last:
                    self._closing.wait(retry_wait_s(self._failures))
            else:
                if not is_last:
                    self._work.wait()
            if is_last:
                return self._client.close()

    def _send_all(self) -> None:
        # Batches from before the node was renamed are kept for a token that may send them, and hold up no others.
        wrong_nodes: dict[int, WatcherError] = {}
        while batch := self._spool.oldest(wrong_nodes):
            number, data = batch
            try:
                receipt = self._post_as_named_now(data)
            except WatcherError as error:
                if error.problem.type == wire.WRONG_NODE:
                    wrong_nodes[node_tag(number)] = error
                elif _is_bad(error.problem, data):
                    self._spool.set_aside(number, str(error))
                else:
                    raise
            else:
                self._spool.remove(number)
                self._heed(receipt)
        if wrong_nodes:
            raise wrong_nodes.popitem()[1]

    def _post_as_named_now(self, data: bytes) -> wire.Receipt:
        """A batch from before the cluster was renamed would otherwise hold up all the node's later ones."""
        try:
            return self._post(data)
        except WatcherError as error:
            if error.problem.type != wire.WRONG_NODE or self._node is None:
                raise
            block = decode_block(data)
            if block.node.name != self._node.name or block.node.cluster == self._node.cluster:
                raise
            return self._post(encode_block(in_cluster_named(block, self._node.cluster or "")))

    def _post(self, data: bytes) -> wire.Receipt:
        headers = {"Content-Type": wire.BATCH_TYPE, wire.CLOCK_HEADER: str(int(time.time() * 1000))}
        start_s = time.monotonic()
        reply = self._client.request("POST", wire.BATCHES_PATH, data, headers | self._more_headers())
        receipt = self._client.decoded(reply.body, wire.Receipt)
        # A request that was held up on its way looks to the watcher like a clock that is behind.
        if receipt.clock_skew_ms is not None and 0 < -receipt.clock_skew_ms <= (time.monotonic() - start_s) * 1000:
            return msgspec.structs.replace(receipt, clock_skew_ms=None)
        return receipt

    def _heed(self, receipt: wire.Receipt) -> None:
        if self._failures and self._warnings.due():
            log.info("the watcher takes batches again")
        self._failures = 0
        skew_ms = receipt.clock_skew_ms
        if skew_ms and wire.clock_is_wrong(skew_ms) and self._clock_warnings.due():
            log.warning("this node's clock is %s. Check its time service.", wire.skew_in_words(skew_ms))
        if self._on_instructions is not None:
            self._on_instructions(receipt.instructions)


def _is_bad(problem: wire.Problem, data: bytes) -> bool:
    """Whether the fault is this batch's own. A proxy's 400 would be the same for all, but its 413 would not."""
    if problem.type == wire.NEWER_FORMAT:
        return data[0] != VERSION  # If it is ours, the watcher will take it once it is upgraded.
    return problem.type == wire.BAD_BATCH or problem.status == 413
