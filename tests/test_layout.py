import itertools

import torch
from hypothesis import given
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
        assert torch.equal(layout.lay(piece, base[start:stop], start), view[box])
    assert torch.equal(visits.bool(), (view >= start) & (view < stop))
    assert (visits <= 1).all()


@given(st.integers(1, 40), st.integers(1, 9))
def test_rows_are_cut_as_torch_chunk_cuts_them(rows, shards):
    tensor = torch.empty(rows, 3)
    cuts = layout.row_cuts(Window.of(tensor), shards)
    sizes = [chunk.numel() for chunk in tensor.chunk(shards)]
    assert [b - a for a, b in itertools.pairwise(cuts)] == sizes + [0] * (shards - len(sizes))
