"""Masks the credentials of a recording so that the agent's code can still run on it."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from adktrace.redaction.credentials import mask_credentials
from adktrace.redaction.sensitive_keys import MASK, get_entry_name, get_item_name, is_secret

_MIN_REPLACED_LENGTH = 6
"""A shorter secret is masked only under its key, because it is likely to occur in unrelated text."""


class CredentialMasker:
    """Masks credentials with a known format, values under a sensitive key, and every occurrence of `known_secrets`.

    Attributes:
        found_secrets: The values that were masked under a sensitive key. An instruction or a reply may repeat them
            without the key, so the caller masks the recording again with them as `known_secrets`.
    """

    def __init__(self, known_secrets: Collection[str] = ()) -> None:
        self.found_secrets: set[str] = set()
        forms = {form for secret in known_secrets for form in (secret, json.dumps(secret, ensure_ascii=False)[1:-1])}
        alternatives = "|".join(map(re.escape, sorted(forms, key=len, reverse=True)))
        self._pattern = re.compile(alternatives) if forms else None
        self._masked_texts: dict[str, str] = {}

    def mask_text(self, text: str) -> str:
        """Return `text` with `MASK` in place of each credential."""
        if text not in self._masked_texts:
            self._masked_texts[text] = mask_credentials(self._pattern.sub(MASK, text) if self._pattern else text)
        return self._masked_texts[text]

    def mask_json(self, value: Any, is_sensitive: bool = False) -> Any:
        """Return a masked copy of `value`. A sensitive list or dict retains its structure, which code may index."""
        if isinstance(value, Mapping):
            return {
                self.mask_text(key): self.mask_json(item, is_sensitive or is_secret(get_entry_name(value, key), item))
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [
                self.mask_json(item, is_sensitive or is_secret(get_item_name(value, index), item))
                for index, item in enumerate(value)
            ]
        if is_sensitive and value is not None and value != "" and not isinstance(value, bool):
            if len(text := str(value)) >= _MIN_REPLACED_LENGTH and text not in MASK:
                self.found_secrets.add(text)
            return MASK
        return self.mask_text(value) if isinstance(value, str) else value

    def mask_schema(self, schema: Any) -> Any:
        """Mask only the strings of a JSON schema, in which a sensitive key names a property and not a value."""
        if isinstance(schema, Mapping):
            return {key: self.mask_schema(item) for key, item in schema.items()}
        if isinstance(schema, list | tuple):
            return list(map(self.mask_schema, schema))
        return self.mask_text(schema) if isinstance(schema, str) else schema
