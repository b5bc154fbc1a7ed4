import io

import pytest
from msgspec import Raw, Struct

from joulebook.core.errors import InputError, LimitError
from joulebook.managers.protocol import Source
from joulebook.managers.saved_json import SavedJson, key_paths

ONE = '{"jobs": [\n{"id": 1, "name": "é"}\n]}'


class Record(Struct):
    id: int
    name: str = ""


class Document(Struct):
    jobs: list[Raw]


def saved(text):
    return SavedJson(Source("file", io.BytesIO(text.encode() if isinstance(text, str) else text)), "lister")


def names(file):
    return [name for each in file.documents(Document) for name in file.each(each.jobs, Record, lambda job: job.name)]


@pytest.mark.parametrize(
    ("text", "times"),
    [
        (ONE.encode("utf-8-sig"), 1),
        (ONE.encode("utf-16"), 1),
        (ONE.encode("cp1252"), 1),
        (f"[ada@login ~]$ lister | tee out\r\n{ONE}\r\n[ada@login ~]$ ", 1),
        (f"```json\n{ONE}\n```\n", 1),
        (ONE + ONE, 2),
        (f"$ lister\n{ONE}\n$ lister\n\ufeff{ONE}\n\n{ONE}", 3),
    ],
)
def test_json_is_read_as_people_save_it(text, times):
    assert names(saved(text)) == ["é"] * times


def test_a_bad_record_is_skipped_with_its_line_and_reason():
    file = saved('{"jobs": [\n{"id": "x"},\n{"id": 2, "name": "b"},\n{"id": "x"}]}')
    assert names(file) == ["b"]
    assert [(row.line, "$.id" in row.reason) for row in file.skipped] == [(2, True), (4, True)]


def test_a_log_loses_only_its_damaged_lines():
    file = saved('d": 0}\n{"id": 1}\n{"id": 2, "na\n{"id": 3}\n{"id": ')
    assert list(file.each(file.values(one_a_line=True), Record, lambda record: record.id)) == [1, 3]
    assert [row.line for row in file.skipped] == [1, 3, 5]


def test_a_log_that_is_all_damage_is_refused():
    with pytest.raises(InputError, match="from line 1001"):
        list(saved('{"id": 1, "na\n' * 2000).values(one_a_line=True))


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        (ONE[:-2], InputError, "cut short"),
        (ONE + "\n" + ONE[:-2], InputError, "cut short from line 6"),
        (ONE + "\n{\n", InputError, "cut short from line 5"),
        ('{"jobs": [\n1,\nNaN]}', InputError, "from line 3"),
        (ONE[3:], InputError, "no beginning"),
        ('{"colour": 1}', InputError, "not from lister"),
        ('{"jobs": ' + "[" * 100_000, LimitError, "levels deep"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(text, error, words):
    with pytest.raises(error, match=words):
        names(saved(text))


def test_keys_are_known_by_their_place_even_in_a_cut_file():
    head = b'$ lister\n{"jobs": [{"name": "{\\"job_id\\": 1", "note": {"time": {}}, "id": 1}, {"sta'
    assert key_paths(head) == {"jobs", "jobs/name", "jobs/note", "jobs/note/time", "jobs/id"}
    assert key_paths(b"JobID|User\n7|ada\n") == set()
