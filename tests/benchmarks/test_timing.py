import collections
import itertools

import pytest

from benchmarks._timing import turns


@pytest.mark.parametrize("count", range(1, 9))
def test_each_contender_follows_each_other_equally_often(count):
    names = list("abcdefgh"[:count])
    order = list(turns(names, 2 * count))
    rounds = [order[start : start + count] for start in range(0, len(order), count)]
    assert [sorted(each) for each in rounds] == [names] * 2 * count
    assert collections.Counter(each[0] for each in rounds) == dict.fromkeys(names, 2)
    neighbours = collections.Counter(pair for each in rounds for pair in itertools.pairwise(each))
    assert neighbours == dict.fromkeys(itertools.permutations(names, 2), 2)
