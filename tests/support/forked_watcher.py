"""A watcher for tests that restart it often: each start is forked from a process that has only done the imports."""

from tests.support.forks import Fork
from tests.support.watcher import Watcher


class ForkedWatcher(Watcher):
    def _launch(self, words):
        return Fork(list(map(str, words)), self._log, self._log, env=self._env)
