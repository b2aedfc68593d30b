"""The Responses API, implemented on top of chat completions."""
