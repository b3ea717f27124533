import collections
import io
import pickle

import numpy as np
import pytest

from pretrain.storage.unpickling import RefusedPickle, load_plain


def load(content, limit=1 << 20):
    return load_plain(io.BytesIO(content), limit)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_comes_back_a_pickle_at_a_time(protocol):
    values = [([1, 300, 70_000, -(2**40)], 0), [0.5, None, True, "é"]]
    file = io.BytesIO(b"".join(pickle.dumps(value, protocol) for value in values))
    assert [load_plain(file, 1000) for _ in values] == values


@pytest.mark.parametrize("protocol", [2, 3, 4])
@pytest.mark.parametrize("array", [np.arange(6, dtype=">i4"), np.asfortranarray(np.arange(6.0).reshape(2, 3))])
def test_arrays_come_back_without_numpy_seeing_the_pickle(protocol, array):
    loaded = load(pickle.dumps(array, protocol))
    assert loaded.values.reshape(loaded.shape).tolist() == array.tolist()


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps(print),
        pickle.dumps(collections.OrderedDict()),
        pickle.dumps({1}),
        pickle.dumps(np.array(["text"]), 4),
        pickle.dumps([1, 2, 3])[:-2],
        pickle.dumps(list(range(2000))),
        b"\x80\x02cnumpy\nndarray\nK\x01\x85R.",
        b"\x80\x03B\xff\xff\xff\x7f.",
    ],
    ids=["function", "class", "set", "strings", "cut short", "too long", "calls ndarray", "claims 2 GB"],
)
def test_anything_else_is_refused(content):
    with pytest.raises(RefusedPickle):
        load(content, limit=1000)


def test_a_huge_memo_index_costs_no_memory():
    assert load(b"\x80\x02K\x01r\xff\xff\xff\x7f.") == 1
