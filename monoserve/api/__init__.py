"""The OpenAI API over aiohttp."""
