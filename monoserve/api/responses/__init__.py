"""The Responses API, as a spelling of a chat."""
