"""Converts between text and tokens: tokenising, chat templates, detokenising, reply parsing and grammars."""
