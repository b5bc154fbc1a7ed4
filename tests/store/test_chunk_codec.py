from hypothesis import given
from hypothesis import strategies as st

from joulebook.core.samples import Block, Series
from joulebook.store.chunk_codec import decode_chunk, encode_chunk
from tests.support.simulated_node import NODE

values = st.one_of(st.none(), st.integers(0, 2**63 - 1), st.sampled_from([0, 4096, 2**63 - 1]))


@given(st.lists(st.lists(values, min_size=1, max_size=5), max_size=6))
def test_any_block_comes_back_as_it_was(columns):
    series = [Series("job", (str(index),), 0, len(own), {"cpu_ms": own}) for index, own in enumerate(columns)]
    block = Block(NODE, "boot", [9, 5, 7, 1, 2], [1, 2, 3, 4, 5], series, {"inlet_c": [1.5, None, 0, -2, 1e99]})
    assert decode_chunk(encode_chunk(block)) == block
