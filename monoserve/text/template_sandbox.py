"""Runs a Jinja template in a sandbox, with the globals that chat templates expect and with limits on its cost.

The operator supplies the template, but the client supplies its input. Real templates copy a list once for each message,
or repeat the tools for each message, so neither their time nor their output is proportional to the request's size.
"""

import json
import re
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.filters import do_dictsort
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from monoserve.core.errors import Abandoned, Busy, InvalidRequest
from monoserve.text.control_tokens import unmarked, upper_but_marks
from monoserve.text.encoder import PromptLimits

MAX_CHARACTERS = 2**26
MAX_STEPS = 5_000_000  # a step reads a field or copies a little data, and takes a microsecond or two
_CHARACTERS_PER_STEP, _ITEMS_PER_STEP = 8192, 128
_DICT_ATTRIBUTES = frozenset(dir(dict))
_PIECE_BYTES = 64
_CLAIM_BYTES = 2**16  # the claim grows by at least this much, so that short chats do not touch it


class TemplateRefusal(InvalidRequest):
    """The template refuses these messages. It may accept them in another shape."""


class Cost:
    """Counts the steps and the memory of one rendering."""

    def __init__(self, limits: PromptLimits) -> None:
        self._limits = limits
        self._num_steps = self._num_characters = self._num_unclaimed = 0

    def step(self, count: int = 1) -> None:
        self._num_steps += count
        self._limits.check_client()
        if self._num_steps > MAX_STEPS:
            message = f"the chat template takes more than {MAX_STEPS:,} steps for this chat; send fewer messages"
            raise InvalidRequest(message, self._limits.field)

    def hold(self, piece: str) -> str:
        self._num_characters += len(piece)
        self._num_unclaimed += len(piece) * (2 if piece.isascii() else 8) + _PIECE_BYTES  # and a copy, once joined
        if self._num_unclaimed > _CLAIM_BYTES:
            self.check_length(self._num_characters)
            self._limits.grow(self._num_unclaimed)
            self._num_unclaimed = 0
        return piece

    def check_length(self, num_characters: int) -> None:
        if num_characters > MAX_CHARACTERS:
            message = f"the chat template makes more than {MAX_CHARACTERS:,} characters of this chat; send less"
            raise InvalidRequest(message, self._limits.field)


_cost: ContextVar[Cost] = ContextVar("cost")


class _Environment(ImmutableSandboxedEnvironment):
    """Counts steps as they are taken, since a template can work for long before it writes anything."""

    intercepted_binops = frozenset(["+"])

    def getattr(self, obj: Any, attribute: str) -> Any:
        _cost.get().step()
        # The sandbox's checks take most of a rendering's time, and they allow these usual cases anyway.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) in (LoopContext, Namespace) and not attribute.startswith("_"):
            with suppress(AttributeError):
                return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _cost.get().step()
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        total = left + right
        if type(total) is list:
            _cost.get().step(len(total) // _ITEMS_PER_STEP)
        elif isinstance(total, str) and len(total) > _CHARACTERS_PER_STEP:
            _cost.get().step(len(total) // _CHARACTERS_PER_STEP)
            _cost.get().check_length(len(total))
        return total


def compile_template(source: str) -> jinja2.Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    environment.filters |= {"tojson": _to_json, "dictsort": _sort_items, "upper": _upper}
    # The `generation` tag marks the assistant's text for training, and renders as its body.
    tree = environment.parse(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source))
    for loop in list(tree.find_all(nodes.For)):
        _break_once_idle(loop)
    return environment.from_string(tree)


def _break_once_idle(loop: nodes.For) -> None:
    """Adds a `break` to a loop over a range whose body does nothing once a flag is set.

    Gemma 4's template finds each message's neighbours in such loops, which makes its time quadratic in a chat's length.
    Only the body could clear the flag again, so the output is the same.
    """
    match loop:
        case nodes.For(
            target=nodes.Name(name=index),
            iter=nodes.Call(node=nodes.Name(name="range")),
            body=[nodes.If() as branch],
            else_=[],
            test=None,
        ):
            stop: list[nodes.Node] = [nodes.Break(lineno=branch.lineno)]
            match branch:
                case nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[]) if _is_flag(flag, index):
                    branch.else_ = stop
                case nodes.If(test=flag, body=[]) if _is_flag(flag, index):
                    branch.body = stop


def _is_flag(test: nodes.Node, index: str) -> bool:
    """Returns whether the test only reads an attribute that does not change as the loop advances."""
    return (
        isinstance(test, nodes.Getattr) and isinstance(test.node, nodes.Name) and test.node.name not in (index, "loop")
    )


def run_template(template: jinja2.Template, variables: dict[str, Any], limits: PromptLimits) -> str:
    """Renders a template. The memory of the output stays claimed afterwards."""
    token = _cost.set(cost := Cost(limits))
    try:
        return "".join(map(cost.hold, template.generate(variables)))
    except (InvalidRequest, Busy, Abandoned):
        raise
    except Exception as error:  # a program can fail in any way
        raise TemplateRefusal(f"the model's chat template refused the messages: {error}", "messages") from None
    finally:
        _cost.reset(token)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Implements transformers' `tojson` filter. Jinja's own filter escapes HTML characters."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if indent is None:
        return encoder.encode(value)
    # Indenting makes a deeply nested value hundreds of times longer.
    return "".join(map(_cost.get().hold, encoder.iterencode(value)))


def _sort_items(mapping: dict[Any, Any], *options: Any, **named: Any) -> list[tuple[Any, Any]]:
    """Implements `dictsort` as if no key had a mark. Marks are random, so each process would have its own order."""
    keys = {unmarked(key) if isinstance(key, str) else key: key for key, _ in mapping.items()}
    ordered = do_dictsort({plain: mapping[key] for plain, key in keys.items()}, *options, **named)
    return [(keys[plain], value) for plain, value in ordered]


def _upper(value: object) -> str:
    return upper_but_marks(str(value))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
