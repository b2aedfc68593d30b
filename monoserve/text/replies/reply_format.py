"""A model's reply format: how it writes reasoning and tool calls, with the parser and the grammar for that format."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate

from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.text.grammars.sources import Source
from monoserve.text.replies import gemma, hermes, llama, mistral, qwen_xml, reasoning, xml_values
from monoserve.text.replies.calls import CallSyntax, is_enforced
from monoserve.text.replies.free_text import read_answer
from monoserve.text.replies.harmony import HarmonyFormat
from monoserve.text.replies.parts import Content, Part, join_parts
from monoserve.text.replies.reasoning import CHANNEL, THINK, ThinkTags, read_thinking
from monoserve.text.replies.rules import Rules, either
from monoserve.text.replies.scanner import Scanner, Wait
from monoserve.text.replies.spec import ReplySpec, Thinking
from monoserve.text.transcript import Markers, Segment

_HARMONY_TOOLS, _HARMONY_REASONING = "openai", "openai_gptoss"  # vLLM's names


class ReplyParser:
    """Parses the streamed text of one reply into parts. The joined parts do not depend on how the text was split."""

    def __init__(self, tags: ThinkTags, syntax: CallSyntax, spec: ReplySpec) -> None:
        self._scanner = Scanner(spec.parallel)
        self._parser: Wait[None] | None = None  # None once all remaining text is content
        if spec.tools or spec.thinking != "closed":
            self._parser = _read(self._scanner, tags, syntax, spec)
            next(self._parser)

    @property
    def is_reasoning(self) -> bool:
        return self._scanner.is_reasoning

    @property
    def reasoning_end(self) -> int | None:
        """The number of characters before the answer: 0 without a think block, and None until the answer has begun."""
        return self._scanner.reasoning_end

    def add(self, text: str) -> list[Part]:
        if self._parser is None:
            return [Content(text)] if text else []
        scanner = self._scanner
        if not scanner.pass_on(text):
            self._advance(self._parser, text, last=False)
        parts, scanner.parts = scanner.parts, []
        return join_parts(parts) if len(parts) > 1 else parts

    def finish(self, is_cut: bool = False) -> list[Part]:
        """Returns the parts that were held back.

        `is_cut` means that the model had not finished, so it might still have closed what it left open.
        """
        if self._parser is None:
            return []
        self._scanner.is_cut = is_cut
        self._advance(self._parser, "", last=True)
        return join_parts(self._scanner.parts)

    def _advance(self, parser: Wait[None], text: str, last: bool) -> None:
        self._scanner.push(text, last)
        try:
            next(parser)
        except StopIteration:
            self._parser = None
            self._scanner.content(self._scanner.rest())


def _read(scanner: Scanner, tags: ThinkTags, syntax: CallSyntax, spec: ReplySpec) -> Wait[None]:
    if spec.thinking != "closed":
        yield from read_thinking(scanner, tags, syntax, spec)
    if spec.tools:
        yield from read_answer(scanner, syntax, spec)


class _TagReader:
    """Gives a ReplyParser the text of segments, and finds the tokens of its reasoning."""

    def __init__(self, parser: ReplyParser, spec: ReplySpec) -> None:
        self._parser = parser
        self._num_tokens = 0
        self._num_reasoning_tokens = 0  # final once `_shares` is None
        self._shares: list[str] | None = None if spec.thinking == "closed" else []  # of tokens that may be reasoning

    @property
    def num_reasoning_tokens(self) -> int:
        """The number of tokens from the first one through the one that ends the think block."""
        if self._shares is not None and self._parser.reasoning_end is None:
            return self._num_tokens if self._parser.is_reasoning else 0
        return self._num_reasoning_tokens

    def answer_tokens(self, number: int) -> range:
        return range(self.num_reasoning_tokens, self._num_tokens)

    def read(self, segment: Segment) -> list[Part]:
        parts = self.add(segment.ids, segment.shares, segment.text)
        if segment.finish_reason:
            parts = join_parts(parts + self._parser.finish(is_cut=segment.finish_reason != "stop"))
            self.add((), (), "")  # counts the reasoning, which may have ended only now
        return parts

    def add(self, ids: Sequence[int], shares: Sequence[str], text: str) -> list[Part]:
        """Reads the fields of a segment that is not the last."""
        parts = self._parser.add(text)
        self._num_tokens += len(ids)
        if self._shares is not None:
            self._shares += shares
            if (end := self._parser.reasoning_end) is not None:
                offsets = list(accumulate(map(len, self._shares), initial=0))
                self._num_reasoning_tokens = bisect_left(offsets, end, hi=self._num_tokens)
                # A stop string can delay a token until after its text, so only an answer token makes the count final.
                if self._num_reasoning_tokens < self._num_tokens:
                    self._shares = None
        return parts


class TagFormat:
    """A reply that is one text, in which tags set off the reasoning and the calls."""

    never_ends: tuple[str, ...] = ()
    header_end = None

    def __init__(self, syntax: CallSyntax, tags: ThinkTags | None) -> None:
        """`tags` is None for a model that does not reason."""
        self._syntax, self.tags = syntax, tags or THINK
        self.name, self.ends = syntax.name, syntax.ends
        self.reasons = tags is not None
        # The detokeniser must keep these, even where they are special tokens.
        self.markers = frozenset(syntax.markers + ((tags.opener, tags.closer) if tags else ()))

    def thinking(self, prompt_text: str, continued: str | None) -> Thinking:
        """Returns the think block's state after a prompt.

        `continued` is the final message's text, if the reply continues it.
        """
        return reasoning.thinking_after(self.tags, prompt_text, continued) if self.reasons else "closed"

    def call_id(self) -> str:
        return self._syntax.call_id()

    def parser(self, spec: ReplySpec) -> ReplyParser:
        return ReplyParser(self.tags, self._syntax, spec)

    def reader(self, spec: ReplySpec) -> _TagReader:
        return _TagReader(self.parser(spec), spec)

    def grammar(self, spec: ReplySpec, special: Callable[[str], int | None]) -> list[Source] | None:
        """Returns llguidance's grammars, root first, or None if nothing is enforced.

        `special` maps a marker to its token id.
        """
        rules = Rules(special)
        if spec.must_call:
            if not spec.tools:
                raise InvalidRequest("tool_choice asks for a call, so tools must not be empty", "tool_choice")
            answer = self._syntax.calls_rule(rules, spec)
        elif spec.content is None:
            if not is_enforced(spec):
                return None
            answer = self._syntax.free_text_rule(rules, spec)
        elif spec.tools:
            answer = either(rules.embed(spec.content), self._syntax.calls_rule(rules, spec))
        elif spec.thinking == "closed":
            return [spec.content]
        else:
            answer = rules.embed(spec.content)
        return rules.finish(f"{reasoning.thinking_rule(rules, self.tags, spec)} {answer}")


ReplyFormat = TagFormat | HarmonyFormat


def markers_of(reply_format: ReplyFormat, special: Callable[[str], int | None]) -> Markers:
    tokens = frozenset(token for token in map(special, reply_format.markers) if token is not None)
    return Markers(tokens, reply_format.header_end)


def is_harmony_chosen(is_shown: bool, tool_call_parser: str, reasoning_parser: str) -> bool:
    """Returns whether replies are Harmony, which has one parser for both. `is_shown` says whether the prompts are."""
    if not is_shown and tool_call_parser != _HARMONY_TOOLS and reasoning_parser != _HARMONY_REASONING:
        return False
    for flag, given, name in (
        ("--tool-call-parser", tool_call_parser, _HARMONY_TOOLS),
        ("--reasoning-parser", reasoning_parser or "auto", _HARMONY_REASONING),
    ):
        if given not in ("auto", name):
            raise StartupError(f"{flag} {given} cannot read Harmony, gpt-oss's format; use {name}, or leave it out")
    return True


def choose_reply_format(template: str, tool_call_parser: str, reasoning_parser: str) -> TagFormat:
    """Returns the format for the named parsers, which have vLLM's names. "auto" chooses by the chat template's
    source.
    """
    syntaxes: dict[str, CallSyntax] = {
        "hermes": hermes.Hermes(),
        "qwen3_coder": qwen_xml.QwenXml(),
        "qwen3_xml": qwen_xml.QwenXml(),
        "llama3_json": llama.Llama(),
        "llama4_json": llama.Llama(),
        "mistral": mistral.Mistral(template),
        "gemma4": gemma.Gemma(),
    }
    syntaxes = {"auto": syntaxes[_shown_in(template)], **syntaxes}
    shown = next((tags for tags in (CHANNEL, THINK) if tags.opener in template or tags.closer in template), None)
    reasons = {"auto": shown, "none": None, "qwen3": THINK, "deepseek_r1": THINK, "gemma4": CHANNEL}
    reasoning_parser = reasoning_parser or "none"
    if tool_call_parser not in syntaxes:
        known = ", ".join([*syntaxes, _HARMONY_TOOLS])
        raise StartupError(f"--tool-call-parser {tool_call_parser!r} is not known; use one of {known}")
    if reasoning_parser not in reasons:
        known = ", ".join([*reasons, _HARMONY_REASONING])
        raise StartupError(f"--reasoning-parser {reasoning_parser!r} is not known; use one of {known}")
    return TagFormat(syntaxes[tool_call_parser], reasons[reasoning_parser])


def _shown_in(template: str) -> str:
    if gemma.OPEN in template:
        return "gemma4"
    if xml_values.FUNCTION in template and xml_values.PARAMETER in template:
        return "qwen3_coder"
    if mistral.CALLS in template:
        return "mistral"
    # Llama 3.2's template never writes the tag.
    is_llama = llama.TAG in template or ("ipython" in template and '"parameters"' in template)
    return "llama3_json" if is_llama and hermes.OPEN not in template else "hermes"
