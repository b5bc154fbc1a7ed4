"""Collects every default that a report rests on."""

from joulebook.core.quantities import first_few

_SUBJECTS_NAMED = 4


class Assumptions:
    """Sentences for the user, each once, in the order in which they were first needed."""

    def __init__(self) -> None:
        self._subjects: dict[str, dict[str, None]] = {}

    def add(self, sentence: str) -> None:
        """Notes a default. The sentence names the setting that replaces it."""
        if sentence not in self._subjects:
            self._subjects[sentence] = {}

    def add_about(self, sentence: str, subject: str) -> None:
        """Notes what holds for some jobs or devices. The first few of them take the place of `{}`."""
        self._subjects.setdefault(sentence, {})[subject] = None

    def sentences(self) -> list[str]:
        return [
            sentence.replace("{}", first_few(subjects, _SUBJECTS_NAMED)) if subjects else sentence
            for sentence, subjects in self._subjects.items()
        ]

    def general_sentences(self) -> list[str]:
        """The same with no job named, for those who may see only some of the jobs."""
        return [
            sentence.replace("job {}", "some jobs") if "job {}" in sentence else named
            for sentence, named in zip(self._subjects, self.sentences())
        ]


class OnCluster(Assumptions):
    """Passes each sentence on with the name of the cluster that it holds for."""

    def __init__(self, whole: Assumptions, cluster: str | None) -> None:
        super().__init__()
        self._whole, self._cluster = whole, cluster

    def add(self, sentence: str) -> None:
        self._whole.add(on_cluster(self._cluster, sentence))

    def add_about(self, sentence: str, subject: str) -> None:
        self._whole.add_about(on_cluster(self._cluster, sentence), subject)


def on_cluster(cluster: str | None, text: str) -> str:
    return text if cluster is None else f"{cluster}: {text}"
