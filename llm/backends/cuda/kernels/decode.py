"""Turns the words that `panels.py` packs into weights, for every kernel that reads them.

Each load is [output, run], and a thread widens what it loaded to the run's 32 weights. So nothing
passes between threads, and the shifts and masks of a weight are constants.

A card converts integers to floats slowly, and before capability 8.9 it has no e4m3. But it
multiplies subnormal floats at full speed. So a code is masked where it lies and taken as a float,
and its scale makes up for the power of two that this loses. That leaves two instructions for a
weight. The power alone would overflow a float, so the weights come out `SHRINKAGE` times too small.
"""

import triton
import triton.language as tl

from llm.backends.cuda import panels

PANEL = tl.constexpr(panels.PANEL)
RUN = tl.constexpr(panels.RUN)
_SHRINKAGE_BITS = tl.constexpr(64)
SHRINKAGE = tl.constexpr(2.0**_SHRINKAGE_BITS.value)


@triton.jit
def decode(rows: tl.tensor, runs: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Gives shrunken weights, as [output, input]. `rows` points to each output's first word.

    A run past the end repeats the last one, so no load needs a mask.
    """
    rows, runs = rows[:, None], tl.minimum(runs, LAYOUT.runs - 1)[None, :]
    codes, worth = _read(rows, runs, LAYOUT.codes)
    scales = _product(rows, runs, LAYOUT.scales)
    offsets = -LAYOUT.codes.zero * scales
    if len(LAYOUT.offsets) > 0:
        offsets += LAYOUT.offset_sign * _product(rows, runs, LAYOUT.offsets)
    width: tl.constexpr = codes.shape[1]
    return codes * (_widened(scales, width) * worth) + _widened(offsets * (1 / SHRINKAGE), width)


@triton.jit
def _product(rows: tl.tensor, runs: tl.tensor, FIELDS: tl.constexpr) -> tl.tensor:
    """One number for each half of a run, which is the shortest span."""
    product = tl.full([rows.shape[0], 2 * runs.shape[1]], 1, tl.float32)
    for field in tl.static_range(len(FIELDS)):
        floats, worth = _read(rows, runs, FIELDS[field])
        product *= _widened(floats * worth * SHRINKAGE - FIELDS[field].zero, product.shape[1])
    return product


@triton.jit
def _read(rows: tl.tensor, runs: tl.tensor, FIELD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A field's bits as floats, at least one a run, and what makes them its shrunken numbers."""
    count: tl.constexpr = (RUN + FIELD.span - 1) // FIELD.span
    index = (tl.arange(0, runs.shape[1] * count) % count)[None, :]
    # A number's lowest bit goes to `place`. An integer stays where it is in its half of a word.
    if FIELD.kind == "unsigned":
        place = index * FIELD.planes[0].bits % 16
        exponent = FIELD.exponent - place
    elif FIELD.kind == "e4m3" or FIELD.kind == "e2m1" or FIELD.kind == "bfloat16":
        place, exponent = 32 - FIELD.planes[0].bits, tl.full([], FIELD.exponent, tl.int32)
    else:
        place, exponent = 0, tl.full([], FIELD.exponent, tl.int32)
    bits = tl.zeros([1, 1], tl.uint32)
    for plane in tl.static_range(len(FIELD.planes)):
        bits |= _read_plane(rows, runs, index, place, FIELD.planes[plane], FIELD.span, count)
    worth = (127 + exponent - _SHRINKAGE_BITS << 23).to(tl.float32, bitcast=True)
    return _as_float(bits, FIELD), worth


@triton.jit
def _read_plane(
    rows: tl.tensor,
    runs: tl.tensor,
    index: tl.tensor,
    place: tl.tensor,
    PLANE: tl.constexpr,
    SPAN: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    first_bit = runs * RUN // SPAN * PLANE.bits
    first_word = rows + (PLANE.start + first_bit // 32) * PANEL
    words = load_runs(first_word, PANEL, (COUNT * PLANE.bits + 31) // 32)
    words = words.to(tl.uint32, bitcast=True)
    if COUNT * PLANE.bits < 32:
        words >>= (first_bit % 32).to(tl.uint32)
    words = _widened(words, index.shape[1])
    source = (index * PLANE.bits % 32).to(tl.uint32)
    target = (tl.zeros_like(index) + place + PLANE.lowest).to(tl.uint32)
    common = tl.minimum(source, target)
    mask = tl.full([], (1 << PLANE.bits) - 1, tl.uint32)
    return words >> (source - common) << (target - common) & mask << target


@triton.jit
def load_runs(first: tl.tensor, STEP: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """`COUNT` values from each pointer. A single load would deal them to different threads."""
    if COUNT == 1:
        words = tl.load(first)
    else:
        even = load_runs(first, 2 * STEP, COUNT // 2)
        words = tl.interleave(even, load_runs(first + STEP, 2 * STEP, COUNT // 2))
    return words


@triton.jit
def _widened(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Repeats each column, until there are `WIDTH`."""
    height: tl.constexpr = x.shape[0]
    width: tl.constexpr = x.shape[1]
    if width < WIDTH:
        repeated = tl.broadcast_to(tl.reshape(x, height, width, 1), height, width, WIDTH // width)
        x = tl.reshape(repeated, height, WIDTH)
    return x


@triton.jit
def _as_float(bits: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    if FIELD.kind == "table":
        low, high = tl.full([], FIELD.tables[0], tl.uint64), tl.full([], FIELD.tables[1], tl.uint64)
        bits = (tl.where(bits < 8, low, high) >> (bits % 8 * 8)).to(tl.uint32) & 0xFF
    elif FIELD.kind == "e4m3" or FIELD.kind == "e2m1":
        # The exponent is widened to 8 bits: the shift copies the sign, and the mask clears that.
        added: tl.constexpr = 4 if FIELD.kind == "e4m3" else 6
        bits = bits.to(tl.int32, bitcast=True) >> added & ~((1 << added) - 1 << 31 - added)
    elif FIELD.kind == "e8m0":
        bits = tl.maximum(bits << 23, 1 << 22)  # The byte 0 stands for a subnormal.
    elif FIELD.kind == "float16":
        bits = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return bits.to(tl.float32, bitcast=True)
