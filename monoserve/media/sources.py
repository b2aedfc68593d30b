"""Reads the file that a `data:` or `file:` URL stands for. `fetch.py` does that for HTTP.

An error gives only the cause. The caller knows which image it was.
"""

import os
import re
import stat
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import msgspec

from monoserve.core.errors import InvalidRequest
from monoserve.core.memory_budget import Claim
from monoserve.core.settings import ImageSettings

_SCHEME = re.compile(r"\s{0,64}([A-Za-z]{1,8}):")
_MAX_HEADER = 1024  # characters before a data URL's comma
_MAX_PATH = 2**14
_SLICE = 2**18  # characters, a multiple of four. Decoding holds the GIL, for under a millisecond a slice
_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n"


def is_remote(url: str) -> bool:
    return _scheme(url) in ("http", "https")


def read_url(url: str, settings: ImageSettings, claim: Claim) -> bytes:
    """Returns the file of a URL that is not remote, and adds its size to `claim`. This blocks."""
    match _scheme(url):
        case "data":
            return _read_data_url(url, settings, claim)
        case "file":
            return _read_file(url, settings, claim)
    raise InvalidRequest("its URL must begin with data:, https:, http: or file:, as in data:image/png;base64,...")


def read_base64(text: str, settings: ImageSettings, claim: Claim, start: int = 0) -> bytes:
    """Decodes the text from `start` on, and adds the result's size to `claim`.

    Line breaks, missing padding, percent-encoding and the URL-safe alphabet are all accepted.
    """
    most = (len(text) - start) * 3 // 4
    check_size(most * 3 // 4, settings)  # the rest might be line breaks
    with claim.borrow(2 * most):
        try:
            parts = [_decode(text[place : place + _SLICE]) for place in range(start, len(text), _SLICE)]
        except ValueError:
            parts = _decode_loosely(text, start)
        check_size(sum(map(len, parts)), settings)
        file = b"".join(parts)
        del parts
    claim.grow(len(file))
    return file


def check_size(num_bytes: int, settings: ImageSettings) -> None:
    if num_bytes > settings.byte_limit:
        limit = f"{settings.max_image_mb:g} MiB (--max-image-mb)"
        raise InvalidRequest(f"its file is over this server's limit of {limit}; shrink or compress it")


def _scheme(url: str) -> str:
    return found[1].lower() if (found := _SCHEME.match(url)) else ""


def _read_data_url(url: str, settings: ImageSettings, claim: Claim) -> bytes:
    """The media type is not read, because clients often get it wrong. The file's own first bytes tell its format."""
    if (comma := url.find(",", 0, _MAX_HEADER)) < 0 or "base64" not in url[:comma].lower():
        raise InvalidRequest("a data: URL must have the form data:image/png;base64,...")
    return read_base64(url, settings, claim, comma + 1)


def _decode(text: str) -> bytes:
    return msgspec.convert(text, bytes)  # this takes an eighth of the time that `binascii` does


def _decode_loosely(text: str, start: int) -> list[bytes]:
    parts, rest = [], b""
    try:
        while start < len(text):
            end = start + _SLICE
            end = escape if (escape := text.find("%", end - 2, end)) >= 0 else end
            piece = rest + unquote_to_bytes(text[start:end]).translate(_TO_STANDARD, _WHITESPACE)
            whole = len(piece) - len(piece) % 4
            parts.append(_decode(piece[:whole].decode("ascii")))
            start, rest = end, piece[whole:]
        rest = rest.rstrip(b"=")
        return [*parts, _decode(rest.decode("ascii") + "=" * (-len(rest) % 4))]
    except ValueError:
        raise InvalidRequest("its data is not valid base64; encode the whole file, once") from None


def _read_file(url: str, settings: ImageSettings, claim: Claim) -> bytes:
    if not (folder := settings.allowed_local_media_path):
        raise InvalidRequest("a file: URL needs --allowed-local-media-path; send the file as a data: URL")
    # One error serves for all of these, so that a client cannot learn which files exist outside the folder.
    missing = InvalidRequest("it is not a readable file under --allowed-local-media-path")
    try:
        parts = urlsplit(url[:_MAX_PATH].strip())
        path = Path(unquote(parts.path if parts.netloc in ("", "localhost") else parts.netloc + parts.path)).resolve()
        if not path.is_relative_to(Path(folder).expanduser().resolve()):
            raise missing
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)  # opening a pipe would block
        try:
            about = os.fstat(descriptor)
            # A folder on the way may have become a link since the path was resolved.
            if not stat.S_ISREG(about.st_mode) or Path(f"/proc/self/fd/{descriptor}").readlink() != path:
                raise missing
            check_size(about.st_size, settings)
            claim.grow(about.st_size)
            return os.read(descriptor, about.st_size)
        finally:
            os.close(descriptor)
    except InvalidRequest:
        raise
    except (OSError, ValueError, RuntimeError):  # the last is for a loop of links
        raise missing from None
