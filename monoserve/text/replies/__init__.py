"""Reasoning and tool calls: the parsers that find them in a reply, and the grammars that enforce the same formats."""
