"""Removal of literals and comments from SQL statements of any dialect, in linear time."""

import re

_PLACEHOLDER = "?"

_STATEMENT_START = re.compile(
    r"""(?:[\s(]|/\*.*?\*/|--[^\n]*+)*+
    (?:select|insert|update|delete|merge|upsert|replace|with|create|alter|drop|truncate|begin|start|commit|rollback
      |savepoint|release|call|exec|execute|explain|show|pragma)(?:[\s;(]|$)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_TOKEN = re.compile(
    r"""(?P<comment>--[^\n]*+|\#[ ][^\n]*+|/\*.*?(?:\*/|\Z))
    # Dialects disagree on where a string with an escaped quote ends, so it extends to the end of the statement.
    | (?P<literal>[qQ]'.*|"[^"]*+(?<=\\)".*|(?:'[^']*+(?:(?<=\\)'.*|'|\Z))++
        |\$(?P<tag>[A-Za-z_]*+)\$.*?(?:\$(?P=tag)\$|\Z)|\d(?:[eE][+-]|[\w.-])*+)
    | (?P<quoted>"[^"]*+"?)
    | (?P<operator>[=<>]|(?i:i?like|values|in|between|then|else)\b)
    | [$:?]?\w++""",
    re.VERBOSE | re.DOTALL,
)
_is_quoted_identifier = re.compile(r'"[A-Za-z_]\w{0,127}"', re.ASCII).fullmatch
_is_column_suffix = re.compile(r"\.|\s{0,8}=").match


def is_sql(text: str) -> bool:
    """Return whether `text` starts like a SQL statement, unlike a Redis command or a JSON query."""
    return _STATEMENT_START.match(text) is not None


def remove_sql_literals(statement: str) -> str:
    """Return `statement` with `?` in place of each string and number, and without comments."""
    is_value_expected = False

    def replace_token(token: re.Match[str]) -> str:
        nonlocal is_value_expected
        match token.lastgroup:
            case "comment":
                return " "
            case "literal":
                return _PLACEHOLDER
            case "quoted":
                # Double quotes enclose an identifier in standard SQL, and a string in MySQL and SQLite.
                if not _is_quoted_identifier(token[0]) or (
                    is_value_expected and not _is_column_suffix(statement, token.end())
                ):
                    return _PLACEHOLDER
        is_value_expected = token.lastgroup == "operator"
        return token[0]

    return _TOKEN.sub(replace_token, statement).strip()
