"""The recording of one turn, and its file format."""

import json
import os
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

from adktrace.core.immutable import thaw
from adktrace.services.serialization import encode_json

FORMAT_NAME = "adktrace-recording"
FORMAT_VERSION = 1

type Json = dict[str, Any]


class RecordingError(ValueError):
    """A file is not a recording, is damaged, was edited or has a newer format. The message is one line."""


class TurnRecording:
    """Everything that one turn read and did. `Runner.export_turn` and `load` create it.

    Args:
        document: The content of the file, without its header.

    Attributes:
        document: The value of the argument. It must not be modified.
    """

    def __init__(self, document: Mapping[str, Any]) -> None:
        self.document: Json = thaw(dict(document))

    def __repr__(self) -> str:
        return f"<TurnRecording of the turn {self.turn_id}>"

    @property
    def turn_id(self) -> str:
        """The id of the recorded turn."""
        return str(self.document["turn"]["turn_id"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the recording as indented JSON. A new file is readable only by its owner.

        Args:
            path: The file to create or overwrite. Missing parent directories are created.

        Raises:
            OSError: The file cannot be written.
        """
        header = {"format": FORMAT_NAME, "version": FORMAT_VERSION, "checksum": _compute_checksum(self.document)}
        text = json.dumps(header | self.document, ensure_ascii=False, indent=2)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            # The error handler writes a lone surrogate as its JSON escape.
            file.write(f"{text}\n".encode(errors="backslashreplace"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a recording. Its whitespace, line endings and Unicode encoding may differ from what `save` wrote.

        Args:
            path: The file to read.

        Returns:
            The recording.

        Raises:
            RecordingError: The file is not a recording, is damaged, was edited or has a newer format.
            OSError: The file cannot be read.
        """
        try:
            document = json.loads(Path(path).read_bytes())
        except (ValueError, RecursionError) as error:
            raise RecordingError(f"{path} is damaged or is not a recording: it is not valid JSON ({error}).") from None
        if not isinstance(document, dict) or document.pop("format", None) != FORMAT_NAME:
            raise RecordingError(f'{path} is not a recording: its "format" is not "{FORMAT_NAME}".')
        version = document.pop("version", None)
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise RecordingError(
                f"{path} has the newer format version {version}, and this release reads {FORMAT_VERSION}. "
                "Upgrade adktrace."
            )
        if version != FORMAT_VERSION:
            raise RecordingError(f'{path} is damaged: its "version" is {version!r:.40} instead of {FORMAT_VERSION}.')
        if document.pop("checksum", None) != _compute_checksum(document):
            raise RecordingError(
                f"{path} was edited or is damaged: its values or their order do not match its checksum. "
                "Restore the file, or export the turn again."
            )
        return cls(document)


def _compute_checksum(document: Json) -> str:
    """Hash the values as they are written, because key order and the difference of 1 and 1.0 reach the model."""
    return sha256(encode_json(document)).hexdigest()
