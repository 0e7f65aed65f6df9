"""Credential masking and content removal: every rule that keeps private data out of telemetry.

Detectors, each for one kind of private data:

- `credentials`: credentials with a recognizable format. Its `mask_credentials` also applies `key_values`.
- `sensitive_keys`: key names whose values are secret.
- `key_values`: secrets next to such a name in free text.
- `error_messages`: user input that an error message quotes.
- `private_values`: the arguments, messages and state of a step, in its error text.
- `common_words`: the words that `private_values` retains.
- `binary`: base64 data and bytes literals.
- `sql`: literals and comments in SQL statements.
- `attribute_keys`: attribute names that mark content, or that a convention defines as free of it.

Policies, which combine the detectors:

- `sanitize`: names, ids and errors that a monitor exports.
- `tool_arguments`: the arguments that the error of another library's tool call repeats.
- `allowlist`: attributes that the sidecar receives from other libraries.
- `third_party_spans`: the names, messages and stack traces of those libraries' spans.
"""
