"""The device state that operations share. Tensors are contiguous, and int32 but for the FLOAT_FIELDS."""

from typing import NamedTuple

from torch import Tensor


class RequestTable(NamedTuple):
    """A request keeps one row from admission until it ends or is preempted."""

    tokens: Tensor  # [rows, max tokens]: the prompt, then the output
    pages: Tensor  # [page tables, rows, max blocks]
    num_tokens: Tensor  # [rows], like every field without a shape
    num_prompt: Tensor
    num_computed: Tensor  # tokens whose keys and values are in the pool
    num_drafted: Tensor  # drafts that follow `num_tokens` in `tokens`; 0 between steps
    adapter_slot: Tensor  # or -1 for the base model
    temperature: Tensor  # 0 is greedy
    top_k: Tensor  # 0 is off
    top_p: Tensor
    min_p: Tensor
    seed_low: Tensor
    seed_high: Tensor
    num_logprobs: Tensor  # alternatives to report beside a sampled token; -1 for no logprobs at all
    adjusted: Tensor  # a sum of the two flags below; unless it is 0, the scores stand in for the logits
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor
    num_biases: Tensor
    bias_tokens: Tensor  # [rows, max biases], distinct within a row
    bias_values: Tensor  # [rows, max biases]
    min_tokens: Tensor
    num_stops: Tensor
    stop_tokens: Tensor  # [rows, max stops]: masked until the output has min_tokens
    has_allowed: Tensor
    allowed: Tensor  # [rows, vocabulary / 32]: token t is allowed if bit t % 32 of word t // 32 is set
    num_bad_tokens: Tensor
    bad_tokens: Tensor  # [rows, max bad tokens]: one bad word after another, with each one's last token t written as ~t


PENALIZED = 1  # a field after `adjusted` can change the logits
MASKED = 2  # the host writes its mask in this step

FLOAT_FIELDS = frozenset(
    ["temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty", "bias_values"]
)


class Batch(NamedTuple):
    """One step's inputs. The host writes the first three; `gather_inputs` derives the rest."""

    size: Tensor  # [1]: members, each a run of one request's tokens
    rows: Tensor  # [members]: each one's row of the request table
    starts: Tensor  # [members + 1]: where each one's tokens begin in the batch
    lengths: Tensor  # [members]: num_computed once this step is done
    last: Tensor  # [members]: where each one's last token is in the batch
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    kv_indices: Tensor  # [page tables, tokens]: page * block size + the offset in that page; -1 for padding
    adapter_slots: Tensor  # [tokens]: each one's adapter's slot, or -1
    live: Tensor  # [1]: the tokens before the padding


class Drafts(NamedTuple):
    """The drafting members come first in a batch. Each has its last token there, followed by its draft tokens."""

    members: Tensor  # [1]
    depth: Tensor  # [1]: drafts of each


class SharedPrefixes(NamedTuple):
    """Runs of blocks that neighbouring members have in common. A member's runs follow each other from block 0 on."""

    size: Tensor  # [1]: runs
    runs: Tensor  # [members, 4]: the first member, the end member, the first block and the end block
    blocks: Tensor  # [members]: where each one's last run ends, or 0. It is stale while there are no runs


class ImageInputs(NamedTuple):
    """What images change in a step. The host writes the first `size` tokens of the last three, and -1 where it has no
    position to give. `gather_inputs` then fills in, in place, those positions and all later tokens, padding included.
    """

    size: Tensor  # [1]
    shifts: Tensor  # [rows]: what to add to a token's position for its rope, once all the row's images lie before it
    places: Tensor  # [tokens]: where the tower's output for each one lies in the pool, or -1 for text
    ahead: Tensor  # [tokens]: how many later tokens each one sees, where images are seen both ways; 0 for text
    positions: Tensor  # [3, tokens]: M-RoPE's time, height and width. They are equal for text


def members(batch: Batch) -> list[tuple[int, int, int]]:
    """Returns each member's row, start and end. This reads the device, so it is for twins only."""
    size = int(batch.size)
    starts = batch.starts[: size + 1].tolist()
    return list(zip(batch.rows[:size].tolist(), starts[:-1], starts[1:], strict=True))


def places_by_value(values: Tensor) -> list[tuple[int, Tensor]]:
    """Returns each value but -1, with the places that hold it. For twins."""
    return [(value, (values == value).nonzero()[:, 0]) for value in values.unique().tolist() if value >= 0]
