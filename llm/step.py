"""The plain data that passes between the engine and a back end."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from llm.media import TEXT_ALONE, MediaInputs, SlotMedia

PAGE_TOKENS = 32
# A step has logits for every slot, and this many more for prompt logprobs and drafts.
SPARE_LOGITS = 96
# Up to about this many tokens, a step's time goes to reading the weights, so drafts cost nothing.
DRAFTING_STEP_TOKENS = 12
# A logit that loses to every other, yet is finite and still beats one that a mask forbids.
BANNED_LOGIT = -1e30
# Stands for a slot's newest token while only the device knows it.
PENDING = -2
# Sampled in place of a token from logits that are not finite.
NO_TOKEN = -1
# A logprob is never lower, nor NaN.
LOWEST_LOGPROB = -9999.0
MAX_TOP_LOGPROBS = 20
# The name of the adapter that is served in place of a model, and so is every request's default.
OWN_ADAPTER = ""

Tokens = NDArray[np.int32]
Floats = NDArray[np.float32]

# Matches `Sampling` in the CPU kernels. `draw` is the next token's uniform random number.
SAMPLING = np.dtype(
    [
        ("temperature", "f4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("top_k", "i4"),
        ("draw", "f8"),
        ("is_masked", "i8"),
    ]
)


class Record(Struct, frozen=True, gc=False, array_like=True):
    """The base of what a step has for each row, which must be quick to build and to send.

    It is built in C, unlike a named tuple, and the garbage collector does not count it.
    """


def fields_of(records: Iterable[Record]) -> Iterator[int]:
    """Gives the first record's fields, then the second one's, and so on."""
    return chain.from_iterable(map(astuple, records))


class Chunk(Record, frozen=True):
    """A run of one slot's tokens that a step computes. Matches `Chunk` in the CPU kernels."""

    slot: int
    start: int
    length: int
    logits: int  # How many of its last tokens need their logits.
    is_prompt: bool
    is_long: bool = False  # Its sequence is long enough for LongRoPE's long factors.


class ChunkStates(NamedTuple):
    """The recurrent state that a chunk reads and those that it writes, each as its pages."""

    source: list[int] | None  # None at the start of a text, where the state is zero.
    targets: dict[int, list[int]]  # By the number of the sequence's tokens that it has taken in.


class StepPlan(NamedTuple):
    """What one step computes."""

    chunks: list[Chunk]
    states: list[ChunkStates]  # One for each chunk, or none if the model has no recurrent layer.
    media: MediaInputs = TEXT_ALONE


class SampleRequest(Record, frozen=True):
    """Asks for a token from one row of a step's logits, with a slot's sampling settings."""

    logits_index: int
    slot: int


class ScoreRequest(Record, frozen=True):
    """Asks for a known token's `Scores` in one row of a step's logits."""

    logits_index: int
    token: int
    top_count: int


class Draft(NamedTuple):
    """Guesses at a slot's next tokens. Their logits lie in the rows after the one it samples."""

    tokens: list[int]
    draws: list[float]  # The random number for the token after each.


class PenaltySettings(NamedTuple):
    """A request's bias and penalties. The sampler counts the tokens that it draws for them."""

    repetition: float
    presence: float
    frequency: float
    prompt: Tokens  # It counts for the repetition penalty alone.
    biased_tokens: Tokens
    biases: Floats
    min_tokens: int
    end_tokens: list[int]  # They are banned until there are `min_tokens`.


class SamplePlan(NamedTuple):
    """What to take from a step's logits."""

    samples: Sequence[SampleRequest] = ()
    # By slot. A slot with a mask has none. A sampler may ignore them all, and the engine then asks
    # for the row after each right guess in turn.
    drafts: Mapping[int, Draft] = {}
    scores: Sequence[ScoreRequest] = ()
    reads: Sequence[SampleRequest] = ()  # Rows to bring to the host, with their penalties.
    edited: Sequence[Floats] = ()  # If any, such a row for each sample, which is drawn from it.
    # By slot, for the requests that have begun or ended since the last plan.
    penalties: Mapping[int, PenaltySettings | None] = {}


class Scores(Record, frozen=True):
    """A token's place in the model's own distribution, before any bias, penalty or filter."""

    token: int
    logprob: float
    rank: int
    likeliest: tuple[int, ...]  # Of equal logits, the lower id comes first.
    likeliest_logprobs: tuple[float, ...]


class ScoreColumns(NamedTuple):
    """Many `Scores` as arrays, which is how a sampler makes them and how they leave its process."""

    tokens: NDArray[np.integer]  # Each scored token, followed by the likeliest in its place.
    logprobs: NDArray[np.floating]  # One for each of `tokens`.
    ranks: NDArray[np.integer]  # One for each scored token.
    lengths: NDArray[np.integer]  # For each scored token, how many of `tokens` belong to it.

    def unpack(self) -> list[Scores]:
        tokens, logprobs = tuple(self.tokens.tolist()), tuple(self.logprobs.tolist())
        bounds = pairwise(accumulate(self.lengths.tolist(), initial=0))
        return [
            Scores(tokens[at], logprobs[at], rank, tokens[at + 1 : end], logprobs[at + 1 : end])
            for rank, (at, end) in zip(self.ranks.tolist(), bounds, strict=True)
        ]


class StepResult(NamedTuple):
    """The answer to a `SamplePlan`."""

    tokens: Sequence[int] = ()  # One for each of its samples.
    accepted: Mapping[int, list[int]] = {}  # By slot, the token after each guess that was right.
    logprobs: ScoreColumns | None = None  # Of all these tokens, for the slots that want them.
    logprob_slots: Sequence[int] = ()  # The slot of each of those.
    scores: ScoreColumns | None = None  # One for each of its score requests.
    rows: Sequence[Floats] = ()  # They must not be written to, and last until the next step.

    def logprobs_by_slot(self) -> dict[int, list[Scores]]:
        by_slot: dict[int, list[Scores]] = {}
        if self.logprobs:
            for slot, scores in zip(self.logprob_slots, self.logprobs.unpack(), strict=True):
                by_slot.setdefault(slot, []).append(scores)
        return by_slot


class AdapterWeights(NamedTuple):
    """A LoRA adapter as a back end holds it."""

    handle: int  # How the back end finds it. 0 stands for no adapter.
    nbytes: int
    memory: object = None  # What the handle points to.


class Adapter(NamedTuple):
    """Its weights last for as long as anything holds it, such as a job."""

    digest: str  # Of its name and its files.
    weights: AdapterWeights


def pages_for(tokens: int, page_tokens: int = PAGE_TOKENS) -> int:
    return -(-tokens // page_tokens)


class SlotTable:
    """The arrays that hold one row for each slot. Back ends read them in place.

    `zeros` makes each array from a shape and a type, so that they can lie in shared memory.
    """

    def __init__(
        self,
        count: int,
        max_model_len: int,
        vocab_size: int,
        tables: int = 1,
        zeros: Callable[[tuple[int, ...], Any], NDArray[Any]] = np.zeros,
    ) -> None:
        self.count = count
        self.max_model_len = max_model_len
        self.vocab_size = vocab_size
        self.max_logits = count + SPARE_LOGITS
        self.tokens: Tokens = zeros((count, max_model_len), np.int32)
        # [table, slot, position // PAGE_TOKENS]. The cache's layout gives each layer its table.
        self.page_tables: Tokens = zeros((tables, count, pages_for(max_model_len)), np.int32)
        # Where the second text of a pair starts, for a model that has token types.
        self.second_starts: Tokens = zeros((count,), np.int32)
        self.second_starts[:] = max_model_len
        # Of the slots whose prompts have images. A back end gets what it needs in the step plan.
        self.media: dict[int, SlotMedia] = {}
        self.sampling = zeros((count,), SAMPLING)
        # How many of the likeliest tokens a slot's logprobs list, or -1 for no logprobs.
        self.top_logprobs: Tokens = zeros((count,), np.int32)
        self.top_logprobs[:] = -1
        self.adapters = zeros((count,), np.int64)  # Their handles.
        # A bit for each token that may be drawn, the lowest first, in whole 32-bit words.
        self.masks = zeros((count, 4 * -(-vocab_size // 32)), np.uint8)
        self._is_masked = self.sampling["is_masked"]
        # Set from outside the engine's thread, so that a step nobody waits for can end early.
        self.abandoned = zeros((count,), np.int32)
        # A back end whose steps can be slow counts its kernels here, to show that it has not hung.
        self.kernel_calls = zeros((1,), np.uint32)

    def set_mask(self, slot: int, mask: bytes | None) -> None:
        self._is_masked[slot] = mask is not None
        if mask is not None:
            self.masks[slot] = np.frombuffer(mask, np.uint8, self.masks.shape[1])

    def allow_only(self, slot: int, token: int) -> None:
        self.set_mask(slot, (1 << token).to_bytes(self.masks.shape[1], "little"))
