"""Where a reply is in Markdown's code, or in the middle of a sentence. A marker there may be just an example.

- A run of backticks begins inline code, which ends at the next run of that length or with the line.
- Three backticks or more that are still open when the line ends begin a fence, if they began the line or if only the
  name of a language follows them. So do three tildes or more that begin a line.
- A fence ends at a line with nothing but a run of its character that is at least as long. A call may follow
  on that line.
"""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

_SHORTEST_FENCE = 3
_LONGEST_RUN = 4  # a grammar is derived from the states, so they must be few: longer runs are all alike
_PIECES = re.compile(r"`+|~+|\n|[^`~\n]+")
_BLANKS, _SENTENCE_ENDS, _QUOTES = " \t\r", ".!?", "\"'(*"
_IS_LANGUAGE = re.compile(r"[a-zA-Z0-9_+#.\r-]*").fullmatch


def kind_of(character: str) -> Hashable:
    """`Markdown` treats characters of one kind alike."""
    sets = ("`", "~", "\n", _BLANKS, _SENTENCE_ENDS, _QUOTES)
    return bool(_IS_LANGUAGE(character)), *(character in characters for characters in sets)


@dataclass(unsafe_hash=True)
class Markdown:
    """Follows text as it comes. Ask it only where the next character is neither a backtick nor a tilde."""

    has_fences: bool = True
    _fence: str = ""  # the run that began the open fence
    _run: str = ""  # the backticks or tildes at the end of the text so far, which may go on
    _is_blank: bool = True  # the line so far
    _inline: str = ""  # the run that began the open inline code
    _inline_leads: bool = False  # whether that run began the line
    _begins_fence: bool = False  # what the line would do if it ended now
    _ends_fence: bool = False
    _after: Literal["sentence", "word", "gap"] = "sentence"  # what the text outside code ends with

    @property
    def begins_line(self) -> bool:
        self._end_run()
        return self._is_blank

    @property
    def in_inline_code(self) -> bool:
        self._end_run()
        return bool(self._inline)

    @property
    def in_code(self) -> bool:
        return self.in_inline_code or (bool(self._fence) and not self._ends_fence)

    @property
    def in_sentence(self) -> bool:
        """Whether a word of an unfinished sentence would come next. Mistral writes a call with no space before it."""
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
                self._inline_leads = self._begins_fence = self._ends_fence = False
            else:
                self._add_words(piece)

    def _add_words(self, piece: str) -> None:
        if words := piece.rstrip(_BLANKS):
            self._is_blank = self._ends_fence = False
        if self._begins_fence and not self._inline_leads and not _IS_LANGUAGE(piece):
            self._begins_fence = False
        if self._fence or self._inline:
            return
        if words:
            self._after = "sentence" if words[-1] in _SENTENCE_ENDS else "gap" if words[-1] in _QUOTES else "word"
        if self._after == "word" and len(words) < len(piece):
            self._after = "gap"

    def _end_run(self) -> None:
        run, self._run = self._run, ""
        if not run:
            return
        leads, self._is_blank, self._after = self._is_blank, False, "sentence" if self._fence else "word"
        if self._fence:
            self._ends_fence = leads and run.startswith(self._fence)
        elif not self._inline:
            if run[0] == "`" or (leads and len(run) >= _SHORTEST_FENCE):
                self._inline, self._inline_leads, self._begins_fence = run, leads, len(run) >= _SHORTEST_FENCE
        elif run == self._inline and run[0] == "`":
            self._inline, self._begins_fence = "", False
        elif not self._inline_leads:
            self._begins_fence = False
