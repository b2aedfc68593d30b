"""A language-model inference server in one asyncio process."""

# Import nothing here: `monoserve --help` must not wait for torch.
__version__ = "0.1.0"
