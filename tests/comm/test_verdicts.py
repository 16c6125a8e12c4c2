"""Judging who goes alone, in worlds too large to start."""

import functools
import pickle

import pytest

from shardtensor.comm import tree
from shardtensor.comm.verdicts import Front, Picture, Position, Stance


def rank(stance, keys=(), *, writes=0, collectives=0, topic=0, is_impatient=False):
    position = Position(stance, frozenset([("world", collectives)]))
    front = (
        Front(position, writes, keys[0], is_impatient) if keys and stance > Stance.READS else None
    )
    return position, list(keys), front, topic


def picture_of(ranks):
    return tree.fold([Picture.of(*own, at) for at, own in enumerate(ranks)], Picture.merge)


def goes_alone(ranks):
    alone = picture_of(ranks).who_goes_alone()
    return [at for at, (_, _, front, _) in enumerate(ranks) if front in alone]


AVERAGE = range(100, 400)


def test_a_rank_that_logs_gives_way_to_thousands_that_wait_for_a_pass():
    ranks = [
        rank(Stance.NEEDS_VALUE, [1, 2]),
        *[rank(Stance.NEEDS_ALL, AVERAGE, writes=300)] * 4095,
    ]
    picture = picture_of(ranks)
    assert goes_alone(ranks) == [0] and picture.how_many(ranks[0][2], [1, 2, *AVERAGE], 1) == 2
    assert len(pickle.dumps(picture)) < len(pickle.dumps(picture_of(ranks[:2]))) + 20


def test_nobody_goes_alone_for_a_late_rank():
    waiting = rank(Stance.NEEDS_VALUE, AVERAGE)
    assert goes_alone([waiting] * 1000 + [rank(Stance.AWAY)]) == []
    assert goes_alone([waiting] * 1000 + [rank(Stance.READS, topic=5)]) == []


@pytest.mark.parametrize("other", [rank(Stance.ENDED), rank(Stance.AWAY, collectives=1)])
def test_a_reader_does_not_wait_for_a_rank_that_cannot_come(other):
    assert goes_alone([rank(Stance.NEEDS_VALUE, [1]), other]) == [0]
    reader = rank(Stance.READS, topic=5)
    assert picture_of([reader, other]).must_read_alone(reader[0], 5, has_progress=False)


def test_ranks_with_the_same_operators_in_other_orders_do_not_wait_for_ever():
    assert goes_alone([rank(Stance.NEEDS_ALL, [1, 2]), rank(Stance.NEEDS_ALL, [2, 1])]) == [1]


def test_of_different_readers_the_most_wait():
    ranks = [rank(Stance.READS, topic=topic) for topic in (5, 5, 6)]
    judge = functools.partial(picture_of(ranks).must_read_alone, ranks[0][0], has_progress=False)
    assert (judge(5), judge(6)) == (False, True)


@pytest.mark.parametrize("size", range(1, 14))
def test_folding_merges_in_the_order_of_a_round(size):
    values, hops = list(range(size)), [list(tree.hops(at, size)) for at in range(size)]
    mail = {}
    while any(hops):
        for at, own in enumerate(hops):
            if own and own[0].sends:
                mail[at, own[0].peer], own[0] = values[at], own[0]._replace(sends=False)
            if own and (not own[0].receives or (own[0].peer, at) in mail):
                hop = own.pop(0)
                if hop.receives:
                    theirs = mail.pop((hop.peer, at))
                    pair = (theirs, values[at]) if hop.peer < at else (values[at], theirs)
                    values[at] = theirs if hop.is_result else pair
    assert values == [tree.fold(list(range(size)), lambda *pair: pair)] * size
