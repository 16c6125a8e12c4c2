import math

import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from shardtensor import layout
from shardtensor.layout import Window


@st.composite
def views(draw):
    """A view of `arange`, whose values are its elements' positions in the storage."""
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    base = torch.arange(torch.Size(shape).numel())
    view = base.view(shape).permute(draw(st.permutations(range(len(shape)))))
    steps = tuple(slice(draw(st.integers(0, 2)), None, draw(st.integers(1, 2))) for _ in shape)
    return base, view[steps]


@given(views(), st.data())
def test_pieces_are_exactly_the_elements_in_a_range(pair, data):
    base, view = pair
    window = Window.of(view)
    start = data.draw(st.integers(0, len(base)))
    stop = data.draw(st.integers(start, len(base)))
    if not window.nested:
        return
    visits = torch.zeros(view.shape, dtype=torch.int64)
    for box, piece in layout.pieces(window, start, stop):
        visits[box] += 1
        assert torch.equal(layout.view_in(piece, base[start:stop], start), view[box])
    assert torch.equal(visits.bool(), (view >= start) & (view < stop))
    assert (visits <= 1).all()


@given(st.integers(1, 40), st.integers(1, 9))
def test_rows_are_cut_as_torch_chunk_cuts_them(rows, shards):
    tensor = torch.empty(rows, 3)
    cuts = layout.row_cuts(Window.of(tensor), shards)
    sizes = [chunk.numel() for chunk in tensor.chunk(shards)]
    assert [len(range(*cuts.span(i))) for i in range(shards)] == sizes + [0] * (shards - len(sizes))


def owners_of(view, cuts):
    """The shard of each element of a view of `arange`."""
    bounds = torch.tensor([cuts.at(i) for i in range(1, cuts.shards + 1)])
    return torch.bucketize(view.contiguous(), bounds, right=True)


@settings(max_examples=500)
@given(views(), st.integers(1, 30), st.booleans())
def test_a_compact_copy_keeps_each_element_with_its_owner(pair, shards, by_rows):
    base, view = pair
    window = Window.of(view)
    assume(window.nested)
    row = math.gcd(window.stride[window.order[0]], len(base)) if by_rows and window.order else 1
    cuts = layout.chunk_cuts(len(base) // row, shards, row)
    copy, owned = layout.compact(window, view.dtype), layout.compact_cuts(window, cuts)
    expected = owners_of(view, cuts)
    assert torch.equal(owners_of(layout.view_in(copy, torch.arange(copy.numel)), owned), expected)
    if view.numel():
        assert owned.owners() == range(expected.min(), expected.max() + 1)
    assert layout.same_owners(window, cuts, copy, owned)


@settings(max_examples=500)
@given(st.integers(2, 40), st.integers(2, 12), st.sampled_from([1, 3]), st.integers(0, 2))
def test_operands_pair_up_only_if_they_have_the_same_owners(rows, shards, width, shift):
    lead, base = torch.arange(rows * 3).view(rows, 3), torch.arange((rows + shift) * width)
    other = base.view(-1, width)[shift:]
    cuts = layout.chunk_cuts(rows, shards, 3), layout.chunk_cuts(rows + shift, shards, width)
    expected = bool((owners_of(lead, cuts[0]) == owners_of(other, cuts[1])).all())
    assert layout.same_owners(Window.of(lead), cuts[0], Window.of(other), cuts[1]) == expected
