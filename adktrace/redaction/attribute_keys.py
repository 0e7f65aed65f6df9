"""Classification of a third-party attribute by its key, which selects the values that the allowlist accepts."""

import re
from enum import Enum, auto
from functools import lru_cache

from adktrace.redaction.sensitive_keys import to_snake_case
from adktrace.semconv import attributes as names

MAX_KEY_LENGTH = 256


class KeyKind(Enum):
    """What a key says about its value. Every kind but `PAYLOAD` also accepts a number or a boolean."""

    PAYLOAD = auto()
    """A convention defines the value as content, whatever its type."""
    CONTENT = auto()
    """The key has a word that marks content."""
    UNKNOWN = auto()
    """The key says nothing, so a string must be an identifier, or a JSON object of token counts."""
    METADATA = auto()
    """A convention defines the value as an id, name, type or route."""
    NAME = auto()
    """A library's key ends in a word such as `name` or `type`. Some libraries name a task after its description."""
    USAGE = auto()
    """The key has a word that marks content, but names a count or cost, such as `input_tokens`."""
    URL = auto()
    SQL = auto()
    ERROR_MESSAGE = auto()
    STACK_TRACE = auto()


_KEYS_BY_KIND = {
    KeyKind.URL: "url.full url.original url.path http.url http.target db.connection_string gen_ai.openai.api_base",
    KeyKind.SQL: "db.query.text db.statement",
    KeyKind.ERROR_MESSAGE: """exception.message error.message otel.status_description
        langfuse.observation.status_message""",
    KeyKind.STACK_TRACE: "exception.stacktrace error.stack code.stacktrace",
    KeyKind.METADATA: """url.template http.host http.user_agent user_agent.original server.address client.address
        network.peer.address network.local.address db.query.summary db.operation db.sql.table code.file.path
        code.filepath code.function os.description process.runtime.description process.executable.path
        input.mime_type output.mime_type gen_ai.output.type gen_ai.response.finish_reasons logfire.msg_template
        gen_ai.evaluation.score.label gen_ai.system llm.system db.system rpc.system messaging.system""",
}
_KINDS_BY_KEY = {key: kind for kind, keys in _KEYS_BY_KIND.items() for key in keys.split()}
_OWN_KEYS = frozenset(key for key in vars(names).values() if type(key) is str and key.startswith("adktrace."))
_LABEL_PREFIX = "adktrace.label."

# These patterns match a key as it is written. Libraries flatten a payload into one attribute for each of its fields.
_is_payload = re.compile(
    r"""(?:
        gen_ai\.(?:prompt|completion)\.\d+ | gen_ai\.(?:input|output)\.messages
      | gen_ai\.tool\.call\.(?:arguments|result)
      | llm\.(?:(?:input|output)_messages|prompts|choices|prompt_template\.variables|tools|request\.functions)
      | (?:input|output)\.(?:value|images?|audio) | tool\.parameters | embedding\.embeddings | retrieval\.documents
      | reranker\.(?:query|(?:input|output)_documents) | ai\.embeddings? | adk\.fn\.(?:arg|return)
      | traceloop\.(?:entity\.(?:input|output)|prompt\.template_variables) | mcp\.request\.argument
      | db\.(?:query\.parameter|query\.result|query\.embeddings|statement\.parameters)
      | https?\.(?:request|response)[._]body(?!\.size) | (?:request|response)_data | fastapi\.arguments
      | message\.contents?
    )(?:\.|$)
    | (?:inputs?|outputs?|prompt|completion|content|final_result|tool_response)$""",
    re.VERBOSE,
).match
_is_in_convention = re.compile(
    r"""(?: gen_ai|mcp|jsonrpc|openai|anthropic|http|url|rpc|db|messaging|graphql|network|net|peer|server|client|code
      | error|exception|thread|otel|service|deployment|telemetry|process|host|os|container|k8s|cloud|faas|aws|azure|gcp
      | adktrace|adk|llm|ai|tool|tool_call|agent|graph|embedding|reranker|openinference|pydantic_ai|logfire|traceloop
      | langfuse|langsmith|langchain|mlflow|litellm|mastra|braintrust|crewai|lmnr|lk
    )\.""",
    re.VERBOSE,
).match
_has_application_fields = re.compile(r"(?:^|\.)(?:metadata|properties|context|attributes|headers?|tags?)\.").search
_has_payload_fields = re.compile(
    r"(?:^|[._])(?:args?|arguments?|kwargs|params?|parameters?|variables|inputs?|outputs?|body|payload)\."
    r"|(?:^|[._])(?:tool|function)[._](?:call[._])?(?:request|response|result)\."
).search

# These patterns match a key in snake case.
_has_content_word = re.compile(
    r"""(?:^|_)(?:
        (?: prompt|completion|instruction|input|output|content|message|msg|text|body|payload|question|answer|reply
          | result|arg|argument|argv|kwarg|param|parameter|command|cmd|cmdline|script|snippet|document|doc
          | chunk|passage|excerpt
          | note|comment|title|subject|description|caption|thought|transcript|transcription|utterance|keyword|term
          | word|embedding|vector|choice|fragment|statement|change|diff|patch|explanation|goal|email|phone
          | filename|filepath|path|address
        )s?
      | query|queries|search|summary|history|memory|reasoning|thinking|feedback|backstory|stdin|stdout|stderr|sql
      | tokens|pii|ssn|iban|dob|birthday|birthdate
    )(?:_|$)
    | (?:^|_)(?:request|response|data|value|file|return|(?:first|last|full|given|family)_name)$""",
    re.VERBOSE,
).search
_ends_with_metadata_word = re.compile(
    r"""(?:^|_)(?:
        u?u?ids?|arn|(?<!first_)(?<!last_)(?<!full_)(?<!given_)(?<!family_)(?<!file_)names?|namespace|types?|kind|models?
      | provider|version|route|method|status|status_code|outcome|level|role|formats?|encoding|language|mode|tier
      | effort|environment|region|hash|fingerprint|(?:finish|stop)_reasons?
    )$""",
    re.VERBOSE,
).search
_is_standard_field = re.compile(
    r"""(?:^|_)(?:
        (?:user|enduser|session|thread|conversation|resource|function)_id
      | (?:agent|tool|model|workflow|operation)_name|model
    )$""",
    re.VERBOSE,
)
_has_usage_word = re.compile(r"(?:^|_)(?:usage|cost|count|(?:input|output|prompt|completion)_tokens)(?:_|$)").search
_is_content_event = re.compile(r"(?:gen_ai|llm)\.").match


def classify_key(key: str, is_in_content_event: bool = False) -> KeyKind:
    """Return the kind of the attribute `key`. In an event that carries content, an unknown key is content too."""
    kind = _classify_key(key) if len(key) <= MAX_KEY_LENGTH else KeyKind.CONTENT
    if is_in_content_event and kind is KeyKind.UNKNOWN and not _ends_with_metadata_word(to_snake_case(key)):
        return KeyKind.CONTENT
    return kind


def is_content_event(name: str) -> bool:
    """Return whether the attributes of the span event `name` are the fields of a message or another payload."""
    return bool(_is_content_event(name)) or classify_key(name) in (KeyKind.PAYLOAD, KeyKind.CONTENT)


@lru_cache(maxsize=4096)
def _classify_key(key: str) -> KeyKind:
    if key in _KINDS_BY_KEY:
        return _KINDS_BY_KEY[key]
    if key.startswith(_LABEL_PREFIX):
        return KeyKind.METADATA
    if _is_payload(key):
        return KeyKind.PAYLOAD
    words = to_snake_case(key)
    if key in _OWN_KEYS and words.endswith("error_message"):
        return KeyKind.ERROR_MESSAGE
    is_metadata = _ends_with_metadata_word(words) and not _has_payload_fields(key)
    if (_has_content_word(words) or _has_payload_fields(key)) and not is_metadata:
        return KeyKind.USAGE if _has_usage_word(words) else KeyKind.CONTENT
    if key in _OWN_KEYS:
        return KeyKind.METADATA
    return KeyKind.NAME if is_metadata and _is_defined_by_convention(key, words) else KeyKind.UNKNOWN


def _is_defined_by_convention(key: str, words: str) -> bool:
    """Return whether a convention or library chose `key`, unlike an application's `customer.name`."""
    if not _is_in_convention(key):
        return bool(_is_standard_field.fullmatch(words))
    return not _has_application_fields(key) or bool(_is_standard_field.search(words))
