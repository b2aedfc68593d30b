"""Creates files and folders that other users cannot read, because the server's files contain or reveal prompts.

A folder with the set-group-ID bit is Unix's way to share files on purpose. In such a folder the group has access too,
as far as the umask allows.
"""

import os
import stat
from pathlib import Path


def open_private(path: str | Path, flags: int) -> int:
    """Opens a file like `os.open`, and serves as the `opener` of `open`. A file that exists keeps its mode."""
    is_shared = flags & os.O_CREAT and _is_group_folder(Path(path).resolve().parent)
    return os.open(path, flags, 0o660 if is_shared else 0o600)


def make_private_folder(folder: Path) -> None:
    """Creates a folder that other users cannot read. A folder that exists keeps its mode."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(0o770 if _is_group_folder(folder.parent) else 0o700, exist_ok=True)


def _is_group_folder(folder: Path) -> bool:
    return bool(folder.stat().st_mode & stat.S_ISGID)
