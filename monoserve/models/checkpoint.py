"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from monoserve.core.errors import StartupError
from monoserve.core.files import read_json
from monoserve.core.settings import SourceSettings
from monoserve.observe import logs

_INDEX = "model.safetensors.index.json"
_ONE_FILE = "model.safetensors"
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    _INDEX,
]
PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]  # small too, but they change no text's result


class HubFailed(Exception):
    """A download from the Hub failed. The message is that of the Hub's client."""


def find_folder(name: str, files: list[str], source: SourceSettings, revision: str | None = None) -> Path | None:
    """Returns a local folder, or downloads `files` for a Hugging Face name. Returns None for any other path."""
    if os.path.isdir(folder := Path(os.path.expanduser(name))):  # Path's own methods raise for some names
        return folder.absolute()
    if name.startswith(("/", ".", "~")) or os.path.exists(folder):
        return None
    from huggingface_hub import snapshot_download  # slow to import, and a folder needs none of it
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """Draws only on a terminal or in a notebook. The Hub's client draws its count of files anywhere."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options["disable"] = options.get("disable") or None
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

    logs.take_over("huggingface_hub")
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                cache_dir=source.download_dir,
                token=source.hf_token,
                allow_patterns=files,
                tqdm_class=Bar,
            )
        )
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        raise HubFailed(error) from None


class Checkpoint:
    """A model's files. The weights are fetched only when asked for, so that a refusal costs no long download.

    The small files are fetched at once. All files of a Hugging Face name come from one commit, however late.
    """

    def __init__(self, name: str, source: SourceSettings, commit: str | None = None) -> None:
        self._name = name
        self._source = source
        revision = commit or (source.revision if name == source.model else None)
        self.folder = self._fetch([*SMALL_FILES, *PROCESSOR_FILES], revision)

    @property
    def address(self) -> tuple[str, str | None]:
        """The name and the commit by which another process finds the same files."""
        is_folder = os.path.isdir(os.path.expanduser(self._name)) or self.folder.parent.name != "snapshots"
        return (str(self.folder), None) if is_folder else (self._name, self.folder.name)

    def other(self, name: str, commit: str | None = None) -> "Checkpoint":
        """Returns another checkpoint, fetched with the same token into the same cache."""
        return Checkpoint(name, self._source, commit)

    def tensor_names(self) -> list[str]:
        """Returns the names of the weights' tensors if they are known without a download, and else none."""
        try:
            if not (names := list(self._weight_map())):
                with safe_open(self.folder / _ONE_FILE, framework="numpy") as file:
                    return list(file.keys())
        except (SafetensorError, OSError):  # the file has yet to be fetched, or reading it will tell what is wrong
            return []
        return names

    def weight_files(self, holding: Callable[[str], bool] = bool) -> list[Path]:
        """Fetches the weights' files. Of several shards, only those with a tensor whose name passes `holding`."""
        # Following the index skips duplicates of the weights, such as Mistral's consolidated.safetensors.
        shards = self._weight_map()
        names = sorted({file for tensor, file in shards.items() if holding(tensor)}) if shards else [_ONE_FILE]
        folder = self.folder
        if not all(os.path.isfile(folder / name) for name in names):
            folder = self._fetch(names, revision=folder.name)  # the Hub's cache names a snapshot after its commit
        if missing := [name for name in names if not os.path.isfile(folder / name)]:
            raise StartupError(f"{self._name} has no {missing[0]}; monoserve reads weights from safetensors files only")
        return [folder / name for name in names]

    def _weight_map(self) -> dict[str, str]:
        shards = read_json(self.folder / _INDEX, optional=True).get("weight_map", {})
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise StartupError(f"the weight_map of {self.folder / _INDEX} must give a file's name for each weight")
        return shards

    def _fetch(self, files: list[str], revision: str | None) -> Path:
        name, source = self._name, self._source
        try:
            folder = find_folder(name, files, source, revision)
        except HubFailed as error:
            raise StartupError(
                f"{name} is not a folder, and could not be fetched from Hugging Face. Check the name and --revision, "
                f"set HF_TOKEN if the model is gated, and unset HF_HUB_OFFLINE if it is not yet downloaded.\n{error}"
            ) from None
        if folder is None:
            raise StartupError(
                f"{name} is not a folder; give a model's folder, or a Hugging Face name such as org/model"
            )
        return folder
