"""Seeded texts and schemas."""

from monoserve.text.replies.harmony_header import MARKERS

WORDS = ["The", " weather", " isn't", " 12345", "\n", "\r\n", "\n\n", "  ", " ", "\t", "é", "🦜", "日本語。", '"', "\\"]
WORDS += ["{", "}", "/", "null", "<", "<|", "|>", "end", "final", "assistant", " to=functions.f", "<|endoftext|>"]
WORDS += [*MARKERS, "<|start|>system<|message|>", "<|channel|>final<|message|>"]
NAMES = ["get_weather", "get", "search-docs", "Files.read", "größe", "end"]
_VALUES = [None, True, False, 0, -3, 1.5, 2.0, 1e-7, 2.5e-5, 1e16, 1e21, 2**63, [], [1, "é\n"], {"b": None, "a": {}}]
_TYPES = ["string", "number", "integer", "boolean", "null", "array", "object", "object", "other"]


def text(rng, least=0):
    return "".join(rng.choices(WORDS, k=rng.randint(least, rng.choice([1, 3, 12]))))


def value(rng):
    return text(rng) if rng.random() < 0.5 else rng.choice(_VALUES)


def schema(rng, depth=3):
    """Any keyword may stand beside any other, and some have values of the wrong type."""
    if rng.random() < 0.05:
        return rng.choice([True, False, {}, []])

    def some(make, most=3):
        return [make() for _ in range(rng.randint(0, most))]

    def inner():
        return schema(rng, depth - 1)

    keys = some(lambda: text(rng), 4)
    keywords = {
        "type": (0.85, lambda: rng.choice(_TYPES) if rng.random() < 0.85 else some(lambda: rng.choice([*_TYPES, 1]))),
        "description": (0.5, lambda: rng.choice(["Same", text(rng)])),
        "title": (0.2, lambda: text(rng)),
        "default": (0.3, lambda: value(rng)),
        "enum": (0.3, lambda: some(lambda: value(rng))),
        "examples": (0.2, lambda: some(lambda: value(rng))),
        "nullable": (0.2, lambda: rng.random() < 0.8),
        "$ref": (0.05, lambda: "#"),
        "required": (0.6, lambda: keys[: rng.randint(0, 3)]),
        "properties": (0.8 * (depth > 0), lambda: {key: inner() for key in keys}),
        "items": (0.6 * (depth > 0), inner),
        "oneOf": (0.2 * (depth > 0), lambda: some(inner)),
        "anyOf": (0.05 * (depth > 0), lambda: some(inner)),
    }
    chosen = [key for key, (chance, _) in keywords.items() if rng.random() < chance]
    return {key: value(rng) if rng.random() < 0.04 else keywords[key][1]() for key in chosen}
