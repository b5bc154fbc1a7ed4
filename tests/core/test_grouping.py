from joulebook.core.grouping import chunks, gathered, grouped, joined


def test_groups_keep_the_order_of_their_keys_and_their_items():
    words = ["gpu", "node", "cpu", "slot", "a"]
    wanted = [(3, ["gpu", "cpu"]), (4, ["node", "slot"]), (1, ["a"])]
    assert list(grouped(words, len).items()) == wanted
    assert list(gathered((len(word), word) for word in words).items()) == wanted


def test_chunks_take_no_more_from_a_stream_than_they_hold():
    stream = iter(range(7))
    assert next(chunks(stream, 2)) == [0, 1]
    assert list(chunks(stream, 3)) == [[2, 3, 4], [5, 6]]
    assert list(chunks([], 3)) == []


def test_spans_that_touch_or_overlap_are_joined():
    assert joined([(8, 9), (2, 4), (0, 2), (3, 7), (4, 5)]) == [(0, 7), (8, 9)]
    assert joined([]) == []
