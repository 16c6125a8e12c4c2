"""Jump ahead in MT19937, the generator behind torch's CPU draws.

The method is that of Haramoto et al. (2008), "Efficient jump ahead for F2-linear random number
generators". Every bit of the output obeys the recurrence given by the characteristic polynomial
`p`. So if `x^n mod p` is `g`, output `n + j` is the XOR of the outputs `i + j` over the terms
`x^i` of `g`. Python integers stand for polynomials over GF(2).
"""

import functools
import re
import threading

import numpy as np
import torch

# The state is a block of this many 32-bit words, which is regenerated all at once.
_BLOCK = 624
_DEGREE = 19937
# `g` is cut into digits of this many bits, each of which starts at a set bit. Wider digits need
# fewer sums, but those no longer stay in the processor's cache.
_WIDTH = 7
_VALUES = 1 << (_WIDTH - 1)
# The length of a run of outputs: a block at any shift within a digit, rounded up to cache lines.
_RUN = _BLOCK + 16
# Jumps are rounded down to this many blocks, so that similar distances share a polynomial.
_STRIDE = 16
# The fewest blocks for which `_jump` beats `_walk`, and for which `_walk` beats drawing with torch.
_SHORTEST_JUMP = 384
_SHORTEST_WALK = 8
# How `distance` searches, in blocks. It only has to cross small draws into unsharded tensors.
_SEARCH_STEP, _LONGEST_SEARCH = 32, 1 << 18

# The layout of `torch.Generator.get_state()` on the CPU.
_STATE = np.dtype(
    {
        "names": ["seed", "left", "next", "words", "has_spare_normal"],
        "formats": ["u8", "i4", "u8", ("u8", _BLOCK), "i4"],
        "offsets": [0, 8, 16, 24, 5040],
        "itemsize": 5056,
    }
)

STATE_BYTES = _STATE.itemsize

_scratch = threading.local()


def skip(generator: torch.Generator, words: int) -> None:
    """Move `generator` past `words` 32-bit outputs."""
    blocks = words // _BLOCK
    if blocks >= _SHORTEST_WALK:
        state = generator.get_state()
        fields = _fields(state)
        jumped = blocks // _STRIDE * _STRIDE if blocks >= _SHORTEST_JUMP else 0
        if jumped:
            fields["words"] = _jump(fields["words"], jumped)
        if blocks > jumped:
            fields["words"] = _walk(fields["words"], blocks - jumped)
        generator.set_state(state)
        words -= blocks * _BLOCK
    if words:
        torch.empty(words, dtype=torch.int32, device="cpu").random_(generator=generator)


def distance(first: torch.Tensor, second: torch.Tensor) -> int | None:
    """How many words lie between two states, found by search. None if they are too far apart."""
    block, wanted = _fields(first)["words"], _fields(second)["words"]
    blocks = 0
    if not np.array_equal(block, wanted):
        marks = _twister_after(wanted).random_raw(2)
        ahead = _twister_after(block)
        for start in range(0, _LONGEST_SEARCH, _SEARCH_STEP):
            rows = ahead.random_raw(_SEARCH_STEP * _BLOCK).reshape(-1, _BLOCK)
            if len(found := np.flatnonzero((rows[:, :2] == marks).all(1))):
                blocks = start + int(found[0])
                break
        else:
            return None
    return blocks * _BLOCK + position(second) - position(first)


def advanced(state: torch.Tensor, words: int, like: torch.Tensor) -> torch.Tensor:
    """The state that is `words` further on, with a spare normal if the state `like` has one."""
    generator = torch.Generator().set_state(state)
    if words and has_spare_normal(state):
        torch.empty(1, dtype=torch.float64, device="cpu").normal_(generator=generator)
    # A pair of normals takes four words. Assume that the spare one came from the last draw.
    has_spare = words >= 4 and has_spare_normal(like)
    skip(generator, words - 4 * has_spare)
    if has_spare:
        torch.empty(1, dtype=torch.float64, device="cpu").normal_(generator=generator)
    return generator.get_state()


def seed_of(state: torch.Tensor) -> int:
    return int(_fields(state)["seed"])


def position(state: torch.Tensor) -> int:
    """How many words of the current block have been used."""
    return _BLOCK + 1 - int(_fields(state)["left"])


def has_spare_normal(state: torch.Tensor) -> bool:
    """Whether the second value of a pair of normals is waiting to be used."""
    return bool(_fields(state)["has_spare_normal"])


def _fields(state: torch.Tensor) -> np.void:
    return state.numpy().view(_STATE)[0]


def _twister_after(block: np.ndarray) -> np.random.MT19937:
    """This thread's numpy generator, about to make the block that follows `block`."""
    if not hasattr(_scratch, "twister"):
        # Reused, since a fresh megabyte for each jump fragments the heap.
        _scratch.twister = np.random.MT19937(0)
        _scratch.sums = np.empty((_VALUES, _RUN), np.uint32)
    state = {"key": block.tolist(), "pos": _BLOCK}
    _scratch.twister.state = {"bit_generator": "MT19937", "state": state}
    return _scratch.twister


def _walk(block: np.ndarray, blocks: int) -> np.ndarray:
    """The same result as `_jump`, by generating every block on the way."""
    twister = _twister_after(block)
    twister.random_raw(blocks * _BLOCK, output=False)
    return twister.state["state"]["key"]


def _jump(block: np.ndarray, blocks: int) -> np.ndarray:
    """The block of state words that comes `blocks` blocks after `block`."""
    twister, sums = _twister_after(block), _scratch.sums
    outputs = twister.random_raw(_DEGREE + _RUN).astype(np.uint32)
    runs = np.ndarray((_DEGREE, _RUN), np.uint32, outputs, strides=(outputs.itemsize,) * 2)

    # Add up the runs whose digits of `g` are equal, then apply each bit of that digit once.
    steps, rows_by_value = _schedule(blocks)
    sums.fill(0)
    for members in steps:
        rows = sums[: len(members)]
        rows ^= runs[members]
    by_value = sums[rows_by_value]
    result = np.zeros(_BLOCK, np.uint32)
    for bit in reversed(range(_WIDTH - 1)):
        with_bit = by_value[1 << bit : 2 << bit]
        result ^= np.bitwise_xor.reduce(with_bit, axis=0)[bit + 1 : bit + 1 + _BLOCK]
        by_value[: 1 << bit] ^= with_bit
    return _untemper(result ^ by_value[0, :_BLOCK])


@functools.lru_cache(maxsize=512)
def _schedule(blocks: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Plan the sums of `_jump` as steps that each add one run to each of the first rows.

    There is a row for each value of a digit without its lowest bit, the most frequent first. Also
    returns the row of each value.
    """
    bits = format(_power_of_x(_BLOCK * (blocks - 1)), "b")[::-1]
    places: list[list[int]] = [[] for _ in range(_VALUES)]
    for digit in re.finditer(f"1.{{,{_WIDTH - 1}}}", bits):
        places[int(digit[0][::-1], 2) >> 1].append(digit.start())
    frequent_first = sorted(range(_VALUES), key=lambda value: -len(places[value]))
    rows = [places[value] for value in frequent_first]
    steps = [np.array([row[i] for row in rows if i < len(row)]) for i in range(len(rows[0]))]
    return steps, np.argsort(frequent_first)


def _power_of_x(exponent: int) -> int:
    result = 1
    for bit in format(exponent, "b"):
        square = int(format(result, "b"), 4)  # over GF(2), squaring spreads the bits out
        result = _reduce(square << int(bit))
    return result


def _reduce(polynomial: int) -> int:
    """`polynomial mod p`, for a degree below twice that of `p`.

    The quotient comes from 1/p = p p^2 p^4 ... p^32 / p^64. Each factor is `p` with its gaps
    doubled, and to this precision p^64 is a pure shift.
    """
    quotient = polynomial >> _DEGREE
    if not quotient:
        return polynomial
    for doubling in range(6):
        product = 0
        for gap in _gaps():
            if gap << doubling > _DEGREE:
                break
            product ^= quotient >> (gap << doubling)
        quotient = product
    for gap in _gaps():
        polynomial ^= quotient << (_DEGREE - gap)
    return polynomial


@functools.cache
def _gaps() -> list[int]:
    """How far each term of the characteristic polynomial is below the leading one."""
    p = 1
    for i in range(32):
        shift = _BLOCK if i == 31 else _BLOCK - 1
        p = (p << shift) ^ (p << (shift - 227)) ^ (0x9908B0DF >> i & 1)
    return [gap for gap, bit in enumerate(format(p, "b")) if bit == "1"]


def _untemper(outputs: np.ndarray) -> np.ndarray:
    """Recover state words from outputs."""
    y = outputs ^ (outputs >> 18)
    y ^= (y << 15) & np.uint32(0xEFC60000)
    word = y
    for _ in range(4):
        word = y ^ ((word << 7) & np.uint32(0x9D2C5680))
    return word ^ (word >> 11) ^ (word >> 22)
