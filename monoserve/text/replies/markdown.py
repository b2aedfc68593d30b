"""Tracks whether a reply is inside Markdown code or mid-sentence, where a marker may be only an example.

- A run of backticks begins inline code, which ends at the next run of that length or with the line.
- Three backticks or more that are still open when the line ends begin a fence, if they began the line or if only the
  name of a language follows them. So do three tildes or more that begin a line.
- A fence ends at a line with nothing but a run of its character that is at least as long. Models also put the backticks
  after the last line of code, which counts unless they pair with others on that line. A call may follow on that line.
- The `>` of a block quote does not count as the beginning of its line.
"""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

_SHORTEST_FENCE = 3
_LONGEST_RUN = 5  # longer runs count as this long, because a grammar is derived from the states, which must be few
_PIECES = re.compile(r"`+|~+|\n|[^`~\n]+")
_BLANKS, _SENTENCE_ENDS, QUOTES = " \t\r", ".!?", "\"'([*"
_MARGIN = f"{_BLANKS}>"
_INDENTS = ("    ", "\t")
_LIST_ITEM = re.compile(r" *([-*+]|[0-9]+[.)])[ \t]")
_HEAD = 40  # how many characters of a line are needed to classify it
_IS_LANGUAGE = re.compile(r"[a-zA-Z0-9_+#.\r-]*").fullmatch


def kind_of(character: str) -> Hashable:
    """Returns a character's class. `Markdown` treats all characters of one class alike."""
    sets = ("`", "~", "\n", _BLANKS, _MARGIN, _SENTENCE_ENDS, QUOTES)
    return bool(_IS_LANGUAGE(character)), *(character in characters for characters in sets)


@dataclass(unsafe_hash=True)
class Markdown:
    """The Markdown state of streamed text. Query it only where the next character is neither a backtick nor a tilde."""

    has_fences: bool = True
    _fence: str = ""  # the run that began the open fence
    _run: str = ""  # the backticks or tildes at the end of the text so far, which may continue
    _is_blank: bool = True  # whether the line so far is blank, apart from the margin of a block quote
    _inline: str = ""  # the run that began the open inline code
    _inline_leads: bool = False  # whether that run began the line
    _begins_fence: bool = False  # what the line would do if it ended now
    _ends_fence: bool = False
    _is_unpaired: bool = False  # whether this line of a fence has an odd number of runs that are as long as the fence's
    _after: Literal["sentence", "word", "gap"] = "sentence"  # what the text outside code ends with

    @property
    def begins_line(self) -> bool:
        self._end_run()
        return self._is_blank and self._after == "sentence"

    @property
    def fence(self) -> str:
        """The run that would end the open fence, if any. Query it at the start of a line."""
        return self._fence

    @property
    def in_inline_code(self) -> bool:
        self._end_run()
        return bool(self._inline)

    @property
    def in_code(self) -> bool:
        return self.in_inline_code or (bool(self._fence) and not self._ends_fence)

    @property
    def in_sentence(self) -> bool:
        """Whether the next word would continue a sentence.

        That needs a gap, because Mistral writes no space before a call.
        """
        return not self.in_code and self._after == "gap"

    def add(self, text: str) -> None:
        for piece in _PIECES.findall(text):
            if not self._run.startswith(piece[0]):
                self._end_run()
            if piece[0] in "`~":
                self._run = (self._run + piece)[:_LONGEST_RUN]
            elif piece == "\n":
                if self.has_fences and (self._begins_fence or self._ends_fence):
                    self._fence = self._inline  # which is empty inside a fence
                self._inline, self._is_blank, self._after = "", True, "sentence"
                self._inline_leads = self._begins_fence = self._ends_fence = self._is_unpaired = False
            else:
                self._add_words(piece)

    def _add_words(self, piece: str) -> None:
        if words := piece.rstrip(_BLANKS):
            self._is_blank, self._ends_fence = self._is_blank and not words.strip(_MARGIN), False
        if self._begins_fence and not self._inline_leads and not _IS_LANGUAGE(piece):
            self._begins_fence = False
        if self._fence or self._inline:
            return
        if words:
            self._after = "sentence" if words[-1] in _SENTENCE_ENDS else "gap" if words[-1] in QUOTES else "word"
        if self._after == "word" and len(words) < len(piece):
            self._after = "gap"

    def _end_run(self) -> None:
        run, self._run = self._run, ""
        if not run:
            return
        leads, self._is_blank, self._after = self._is_blank, False, "sentence" if self._fence else "word"
        if self._fence:
            is_long = run.startswith(self._fence)
            self._is_unpaired ^= is_long and run[0] == "`"
            self._ends_fence = is_long and (leads or self._is_unpaired)
        elif not self._inline:
            if run[0] == "`" or (leads and len(run) >= _SHORTEST_FENCE):
                self._inline, self._inline_leads, self._begins_fence = run, leads, len(run) >= _SHORTEST_FENCE
        elif run == self._inline and run[0] == "`":
            self._inline, self._begins_fence = "", False
        elif not self._inline_leads:
            self._begins_fence = False


class Indentation:
    """Detects indented code blocks in streamed text, which follow a blank line.

    Inside a list, an indent is not code.
    """

    def __init__(self) -> None:
        self._head = ""  # the start of the current line
        self._has_text = self._in_list = self._may_be_code = False

    @property
    def in_code(self) -> bool:
        return self._may_be_code and not self._in_list and self._head.startswith(_INDENTS)

    def add(self, text: str) -> None:
        for number, piece in enumerate(text.split("\n")):
            if number:
                self._end_line()
            self._head = (self._head + piece)[:_HEAD]

    def _end_line(self) -> None:
        if self._head.strip(_BLANKS):
            self._has_text, self._may_be_code = True, self.in_code
            if not self._may_be_code:
                self._in_list = bool(_LIST_ITEM.match(self._head)) or (self._in_list and self._head[0] in _BLANKS)
        else:
            self._may_be_code = self._has_text
        self._head = ""
