from joulebook.core.grouping import gathered, grouped


def test_groups_keep_the_order_of_their_keys_and_their_items():
    words = ["gpu", "node", "cpu", "slot", "a"]
    wanted = [(3, ["gpu", "cpu"]), (4, ["node", "slot"]), (1, ["a"])]
    assert list(grouped(words, len).items()) == wanted
    assert list(gathered((len(word), word) for word in words).items()) == wanted
