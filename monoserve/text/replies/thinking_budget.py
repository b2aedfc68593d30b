"""Ends a reply's reasoning once it has used its `thinking_token_budget`, by masking all tokens but those of the end.

Only text shows where reasoning ends, since a marker can be spelled in many ways. So the host follows the output. It
always knows the earliest position at which the budget can run out, and no step before that position needs a mask.
"""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from monoserve.text.replies.harmony_header import ANALYSIS, CHANNEL, COMMENTARY, END, FINAL, MESSAGE, START
from monoserve.text.replies.markdown import Markdown
from monoserve.text.replies.reasoning import ThinkTags
from monoserve.text.replies.reply_format import ReplyFormat, TagFormat
from monoserve.text.replies.spec import Thinking
from monoserve.text.tokenizer import Tokenizer

_STRIDE = 256  # tokens to read at a time while the budget is far from used


class _TaggedReasoning:
    """Follows a think block."""

    reserved = 1  # tokens of the budget, for the line break before the closer

    def __init__(self, tokenizer: Tokenizer, tags: ThinkTags, is_open: bool) -> None:
        self.is_open, self.is_over, self.num_tokens = is_open, False, 0
        self._tokenizer, self._tags, self._markdown = tokenizer, tags, Markdown()
        self._held = ""  # the end of the text, if it may be the start of a marker
        self._begins_line = is_open

    def read(self, tokens: Sequence[int]) -> None:
        """Until the block is open, give it one token at a time."""
        text, (opener, closer, _, label) = self._held + "".join(self._tokenizer.token_texts(tokens)), self._tags
        if self.is_open:
            self.num_tokens += len(tokens)
        elif (text := text.lstrip()).startswith(opener + label) or not (opener + label).startswith(text):
            self.is_open, self.is_over = True, not text.startswith(opener)
        else:
            self._held = text
            return
        self._begins_line, markdown = text.endswith("\n"), self._markdown
        # In other code, only the reply's end would show whether a closer is quoted. It counts as real, because a second
        # closer must never be forced into the answer.
        while closer in text and not self.is_over:
            before, _, text = text.partition(closer)
            markdown.add(before)
            if markdown.in_inline_code and not text:
                self._held = closer
                return
            self.is_over = not (markdown.in_inline_code and text.startswith("`"))
            markdown.add(closer)
        self._held = next(closer[:size] for size in reversed(range(len(closer))) if text.endswith(closer[:size]))
        markdown.add(text.removesuffix(self._held))

    def endings(self) -> list[str]:
        """A closer within Markdown code would be only quoted, so the line and any fence are ended first."""
        markdown, line_end = copy(self._markdown), "" if self._begins_line else "\n"
        markdown.add(self._held + line_end)
        return [line_end + (markdown.fence and f"{markdown.fence}\n") + self._tags.closer]

    def usual_endings(self) -> list[str]:
        return [self._tags.closer, f"\n{self._tags.closer}"]

    def state_after(self, text: str) -> Thinking:
        """A closer that more text follows may be only an example, after which the reply can still open a block."""
        if text.rfind(self._tags.opener) > text.rfind(self._tags.closer):
            return "open"
        return "closed" if text.rstrip().endswith(self._tags.closer) else "may"


class _HarmonyReasoning:
    """Follows the analysis messages, of which there may be several before the answer or a call."""

    reserved = 0

    def __init__(self, tokenizer: Tokenizer, is_open: bool) -> None:
        self.is_open, self.is_over, self.num_tokens = is_open, False, 0
        self._tokenizer, self._header_end = tokenizer, tokenizer.special_token(MESSAGE)
        self._message_ends = set(map(tokenizer.special_token, (END, START, CHANNEL)))
        self._header: list[int] | None = None if is_open else []  # None within a message's text

    def read(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self._header is None and token in self._message_ends:
                self.is_open, self._header = False, [token]
            elif self._header is None:
                self.num_tokens += self.is_open
            elif token != self._header_end:
                self._header.append(token)
            else:
                header, self._header = "".join(self._tokenizer.token_texts(self._header)), None
                self.is_open = _begins_reasoning(header)
                self.is_over |= "to=" in header or FINAL in header

    def endings(self) -> list[str]:
        """The model chooses between an answer and a call, but it cannot go back to its analysis."""
        return [f"{END}{START}assistant{CHANNEL}{channel}" for channel in (FINAL, COMMENTARY)]

    usual_endings = endings

    def state_after(self, text: str) -> Thinking:
        header, has_text, _ = text.rpartition(END)[2].partition(MESSAGE)
        return "open" if CHANNEL in header and _begins_reasoning(header) else "closed" if has_text else "may"


def _begins_reasoning(header: str) -> bool:
    return ANALYSIS in header and "to=" not in header


_Reasoning = _TaggedReasoning | _HarmonyReasoning


class ReasoningFormat:
    """How one model's reasoning is followed and ended."""

    def __init__(self, reply_format: ReplyFormat, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._format, self._tokenizer, self._vocab_size = reply_format, tokenizer, vocab_size
        self.encode = cache(self._encode)  # there are few endings

    def follow(self, is_open: bool) -> _Reasoning:
        if isinstance(self._format, TagFormat):
            return _TaggedReasoning(self._tokenizer, self._format.tags, is_open)
        return _HarmonyReasoning(self._tokenizer, is_open)

    def ending_tokens(self) -> set[int]:
        """Returns the tokens that a budget may force, apart from the end of a fence."""
        return {token for text in self.follow(True).usual_endings() for token in self.encode(text)}

    def state_after(self, last_turn: Sequence[int]) -> Thinking:
        """Returns the state of the reasoning after a raw prompt, by the markers in its last turn."""
        return self.follow(True).state_after("".join(self._tokenizer.token_texts(last_turn)))

    def _encode(self, text: str) -> list[int]:
        """A tokenizer may have more ids than its model, and those lie outside a mask."""
        return [token for token in self._tokenizer.encode(text, add_special_tokens=False) if token < self._vocab_size]


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    format: ReasoningFormat
    num_tokens: int
    is_open: bool  # the prompt has begun the reasoning
    is_raw: bool  # the reply is not parsed, so a grammar would leave no room for reasoning

    @property
    def forces_first_token(self) -> bool:
        return self.is_open and self.num_tokens <= self.format.follow(True).reserved


class BudgetState:
    """One choice's use of its budget. It is derived from the output, so a preemption leaves nothing to restore."""

    def __init__(self, budget: ThinkingBudget, output: Sequence[int]) -> None:
        self._reasoning, self._encode = budget.format.follow(budget.is_open), budget.format.encode
        self._limit, self._output = budget.num_tokens - self._reasoning.reserved, output
        self._num_seen = 0
        self._begun: list[list[int]] = []  # what remains of each ending that the output has begun
        self._next_look: float = 0

    def may_bind(self, position: int) -> bool:
        """Returns whether any token of the output up to this position may yet have to be forced."""
        if position < self._next_look:
            return False
        earliest = self._follow()
        self._next_look = earliest if earliest == math.inf else min(earliest, self._num_seen + _STRIDE)
        return position >= earliest

    def restrict(self, masks: NDArray[np.uint32]) -> None:
        """Narrows the mask for the next token, and then those after each draft token.

        A grammar may forbid the ending for now, as it does within a character. The ending then waits for a later step.
        """
        masks[max(int(min(self._follow() - self._num_seen, len(masks))), 1) :] = 0  # an empty mask rejects a draft
        mask = masks[0]
        if allowed := [token for token, *_ in self._endings() if mask[token // 32] >> token % 32 & 1]:
            mask[:] = 0
            for token in allowed:
                mask[token // 32] |= 1 << token % 32

    def _follow(self) -> float:
        """Reads the new output, and returns the earliest position at which a token may have to be forced."""
        reasoning, output = self._reasoning, self._output
        while self._begun or not reasoning.is_over:
            room = 0 if self._begun else max(self._limit - reasoning.num_tokens, 0)
            if self._num_seen == len(output):
                return self._num_seen + room
            tokens = output[self._num_seen : self._num_seen + (room if room and reasoning.is_open else 1)]
            self._begun = [rest for first, *rest in self._endings() if rest and first == tokens[0]]
            reasoning.read(tokens)
            self._num_seen += len(tokens)
        return math.inf

    def _endings(self) -> list[list[int]]:
        """Returns the runs of tokens of which one must come next, if any."""
        reasoning = self._reasoning
        if self._begun or reasoning.is_over or not reasoning.is_open or reasoning.num_tokens < self._limit:
            return self._begun
        return list(filter(None, map(self._encode, reasoning.endings())))
