"""Saves the blobs of a user's message as artifacts."""

from collections.abc import Sequence
from posixpath import splitext

from adktrace.core.content import Content, Part
from adktrace.runtime.contexts import CallbackContext
from adktrace.services.artifacts.base import USER_PREFIX


async def save_uploads(message: Content, ctx: CallbackContext) -> Content:
    """Save each blob of `message` as a separate artifact, and return the message with references instead."""
    parts = list(message.parts)
    blobs = {index: part.inline_data for index, part in enumerate(parts) if part.inline_data is not None}
    names = [_escape_scope(blob.name or f"upload_{ctx.invocation_id}_{index}") for index, blob in blobs.items()]
    for (index, blob), name in zip(blobs.items(), _deduplicate_names(names), strict=True):
        version = await ctx.save_artifact(name, Part(inline_data=blob))
        reference = f'version {version} of the artifact "{name}"' if version else f'the artifact "{name}"'
        parts[index] = Part(f"{parts[index].text or ''}[An uploaded file ({blob.mime_type}) is saved as {reference}.]")
    return Content("user", parts)


def _escape_scope(name: str) -> str:
    # The sender controls the name, and must not overwrite the application's user-scoped artifacts.
    return name.replace(":", "_", 1) if name.startswith(USER_PREFIX) else name


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return `names` with a number added to each repetition: "image.png", "image-2.png"."""
    reserved_names, unique_names = set(names), []
    last_numbers: dict[str, int] = {}
    for name in names:
        unique_name = name
        if name in last_numbers:
            stem, extension = splitext(name)
            while unique_name in reserved_names:
                last_numbers[name] += 1
                unique_name = f"{stem}-{last_numbers[name]}{extension}"
            reserved_names.add(unique_name)
        last_numbers.setdefault(name, 1)
        unique_names.append(unique_name)
    return unique_names
