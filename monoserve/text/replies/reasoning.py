"""Parses and enforces the think block that may begin a reply."""

import re
from typing import NamedTuple

from monoserve.text.grammars.sources import literal
from monoserve.text.history import END_OF_CHANNEL, END_OF_THOUGHT, START_OF_CHANNEL, START_OF_THOUGHT
from monoserve.text.replies.calls import CallSyntax, is_enforced
from monoserve.text.replies.free_text import FreeText, try_calls
from monoserve.text.replies.free_text_rules import Trigger, free_text_lexemes, literal_steps
from monoserve.text.replies.parts import Part
from monoserve.text.replies.rules import GAP, SPACES, Rules, either
from monoserve.text.replies.scanner import Scanner, Wait
from monoserve.text.replies.spec import ReplySpec, Thinking

_NEWLINES = re.compile(r"[\n]*")


class ThinkTags(NamedTuple):
    opener: str
    closer: str
    gap: str  # between the block and verbatim content; it is fixed, or the content's start would be ambiguous
    label: str = ""  # ordinary text after the opener, which is not part of the reasoning


THINK = ThinkTags(START_OF_THOUGHT, END_OF_THOUGHT, gap="\n\n")
CHANNEL = ThinkTags(START_OF_CHANNEL, END_OF_CHANNEL, gap="", label="thought")


def thinking_after(tags: ThinkTags, prompt: str, continued: str | None) -> Thinking:
    """Returns the think block's state after a prompt.

    Only the prompt's end counts, because a user may write the markers.
    """
    prompt, opening = prompt.rstrip(), tags.opener + tags.label
    if said := (continued or "").strip():
        opened = said.startswith(tags.opener) or prompt.removesuffix(said).rstrip().endswith(opening)
        return "open" if opened and tags.closer not in said else "closed"
    return "open" if prompt.endswith(opening) else "closed" if prompt.endswith(tags.closer) else "may"


def read_thinking(scanner: Scanner, tags: ThinkTags, syntax: CallSyntax, spec: ReplySpec) -> Wait[None]:
    """Parses the think block. If there is none, the leading whitespace is left unsettled."""
    if spec.thinking == "open":
        scanner.is_reasoning = True
        yield from scanner.collect(_NEWLINES)  # a space may belong to a thought that is being continued
    elif not spec.verbatim:
        yield from scanner.space()
    if (yield from scanner.accept(tags.opener)):
        scanner.is_reasoning = True
        yield from scanner.accept(tags.label)
        yield from scanner.space()
    if not scanner.is_reasoning:
        scanner.reasoning_end = 0
        return
    scanner.settle()
    if (yield from _read_thought(scanner, tags, syntax, spec)):
        scanner.is_reasoning, scanner.reasoning_end = False, scanner.position
        yield from scanner.accept(tags.gap) if spec.verbatim else scanner.space()
    scanner.settle()


def _read_thought(scanner: Scanner, tags: ThinkTags, syntax: CallSyntax, spec: ReplySpec) -> Wait[bool]:
    """Parses the reasoning, and returns whether the block was closed.

    Models sometimes call a tool and stop without closing the block. Only the end of the reply shows whether a call is
    real, or one that the model was just thinking about. Under a grammar the model must close the block.
    """
    # Under a grammar, fences do not count: a model that left one open could never end its reasoning.
    free_text = FreeText(scanner.reasoning, has_fences=not is_enforced(spec))
    openers = syntax.openers if spec.tools and not is_enforced(spec) else ()
    earlier: list[Part] = []  # calls that were followed by more reasoning; their text was already emitted as reasoning
    while marker := (yield from scanner.until((tags.closer, *openers), free_text.add)):
        scanner.settle()
        if marker == tags.closer:
            if (yield from _is_quoted(scanner, tags, free_text, spec)):
                free_text.add(scanner.take(len(tags.closer)))
                continue
            scanner.take(len(tags.closer))
            return True
        start, stands_alone = scanner.position, free_text.markdown.begins_line and not free_text.markdown.in_code
        may_call = marker == syntax.opener or free_text.markdown.begins_line
        if not may_call or not (calls := (yield from try_calls(scanner, syntax, spec))):
            free_text.add(scanner.take(len(marker)))
        elif (yield from scanner.ends_here()):
            scanner.is_reasoning, scanner.reasoning_end = False, start
            scanner.emit(*earlier, *calls)
            yield from scanner.space()
            return False
        else:
            free_text.add_quoted(scanner.settle())
            earlier += calls if stands_alone else ()
    free_text.finish()
    if not scanner.is_cut:
        scanner.emit(*earlier)
    return False


def _is_quoted(scanner: Scanner, tags: ThinkTags, free_text: FreeText, spec: ReplySpec) -> Wait[bool]:
    """Returns whether the closing marker that comes next is only quoted in code within the reasoning."""
    if is_enforced(spec) or not free_text.markdown.in_code:
        return free_text.markdown.in_code
    mark = scanner.mark()
    scanner.take(len(tags.closer))
    # The model may have forgotten to close the code. In that case no other marker follows, and this one is real.
    is_quoted = free_text.markdown.in_inline_code and (yield from scanner.sees("`"))
    is_quoted = is_quoted or (yield from scanner.until((tags.closer,), lambda _: None))
    scanner.rewind(mark)
    return bool(is_quoted)


def thinking_rule(rules: Rules, tags: ThinkTags, spec: ReplySpec) -> str:
    if spec.thinking == "closed":
        return ""
    free = not spec.must_call and not spec.constrained  # free text follows, and brings its own whitespace
    gap = literal(tags.gap) if spec.verbatim else "" if free else GAP
    end = Trigger(literal_steps(tags.closer), begins_call=False)
    thought = free_text_lexemes(rules, end, has_fences=False)
    closed = either(*(rules.text_then(text, tags.closer) for text in (thought.before_marker, thought.plain_lines)))
    rest = f"{closed} {gap}"
    if spec.thinking == "open":
        return rest
    opening = (
        rules.contested(tags.opener, SPACES if free else "") if free or spec.verbatim else rules.marker(tags.opener)
    )
    return f"({opening} {rest})?"
