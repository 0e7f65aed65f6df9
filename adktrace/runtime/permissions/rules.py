"""Rule sets, tool rules, and the resolved resources that rules are matched against."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from adktrace.core.permissions import Access, FileAccess, ToolAccess, WebAccess
from adktrace.core.steps import ResourceKind
from adktrace.core.text import strip_quotes
from adktrace.runtime.permissions.file_rules import FileRule, ResolvedFile, resolve_file
from adktrace.runtime.permissions.globs import compile_name_pattern, fold_case, reject_unsupported_syntax
from adktrace.runtime.permissions.web_rules import ResolvedUrl, WebRule, resolve_url


@dataclass(frozen=True, slots=True)
class Resource:
    """The resolved subject of a permission request.

    Attributes:
        kind: "file", "web" or "tool".
        name: The real path, the URL without credentials and query, or the tool name.
        mode: The file mode, the HTTP method, or "call".
        access: The normalized access that is passed to the prompter.
        target: The value that rules are matched against.
    """

    kind: ResourceKind
    name: str
    mode: str
    access: Access
    target: ResolvedFile | ResolvedUrl | str

    @property
    def grant_key(self) -> str:
        """The key under which a grant for this resource is stored. Its format is persistent."""
        symlinks = self.target.affected_paths[1:] if isinstance(self.target, ResolvedFile) else ()
        return json.dumps([self.kind, self.mode, self.name, *symlinks])


def resolve_access(access: Access, files_dir: Path | None) -> Resource:
    """Resolve `access`, with a relative path based on `files_dir`. Raise TypeError or ValueError if it is invalid."""
    if isinstance(access, FileAccess):
        file = resolve_file(access, files_dir)
        return Resource("file", file.access.path, file.access.mode, file.access, file)
    if isinstance(access, WebAccess):
        url = resolve_url(access)
        return Resource("web", url.resource, str(url.access.method), url.access, url)
    if isinstance(access, ToolAccess):
        return Resource("tool", _get_tool_name(access), "call", access, access.name)
    raise TypeError(f"access must be a FileAccess, WebAccess or ToolAccess, got {type(access).__name__}.")


class ToolRule:
    """A compiled ToolAccess rule.

    `broad` selects the matching of deny and ask rules. `text` is the form of the rule that steps record.
    """

    def __init__(self, rule: ToolAccess, *, broad: bool) -> None:
        pattern = strip_quotes(_get_tool_name(rule))
        reject_unsupported_syntax(pattern)
        # A tool name may contain a dot, but .* at the start or after _ or - indicates a regular expression.
        if not re.fullmatch(r"[\w.:/*?\[\]!^-]+", pattern) or re.search(r"(?:^|[_-])\.\*", pattern):
            raise ValueError("name must be one tool name or one glob, such as github_*. Write a rule for each tool.")
        self.text = f"call {pattern}"
        self._broad = broad
        self._name_matcher = compile_name_pattern(_fold_tool_name(pattern) if broad else pattern)

    def is_match(self, name: str) -> bool:
        """Return whether the rule applies to the tool `name`."""
        return bool(self._name_matcher(_fold_tool_name(name) if self._broad else name))


class RuleSet:
    """The `rules` that have one `effect`. An ambiguous rule matches broadly in deny and ask, and narrowly in allow."""

    def __init__(self, effect: Literal["allow", "ask", "deny"], rules: Iterable[Access] | Access | None) -> None:
        self._effect = effect
        self._file_rules: list[FileRule] = []
        self._web_rules: list[WebRule] = []
        self._tool_rules: list[ToolRule] = []
        if rules is None:
            return
        for rule in rules if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules]:
            try:
                self._add_rule(rule, broad=effect != "allow")
            except (TypeError, ValueError) as error:
                error_type = TypeError if isinstance(error, TypeError) else ValueError
                raise error_type(f"The {effect} rule {rule!r} is invalid. {error}") from None

    def _add_rule(self, rule: object, *, broad: bool) -> None:
        if isinstance(rule, FileAccess):
            self._file_rules.append(FileRule(rule, broad=broad))
        elif isinstance(rule, WebAccess):
            self._web_rules.append(WebRule(rule, broad=broad))
        elif isinstance(rule, ToolAccess):
            self._tool_rules.append(ToolRule(rule, broad=broad))
        else:
            raise TypeError("A rule must be FileAccess(path, mode), WebAccess(url) or ToolAccess(name).")

    def find_match(self, target: ResolvedFile | ResolvedUrl | str) -> str | None:
        """Return the text of the first rule that matches `target` (a file, URL or tool name), or None."""
        if isinstance(target, str):
            if not self._tool_rules:  # Every tool call is checked, and most policies have no tool rule.
                return None
            matching_rules = (rule.text for rule in self._tool_rules if rule.is_match(target))
        elif isinstance(target, ResolvedFile):
            matching_rules = (rule.text for rule in self._file_rules if rule.is_match(target))
        else:
            matching_rules = (rule.text for rule in self._web_rules if rule.is_match(target))
        text = next(matching_rules, None)
        return text and f"{self._effect} {text}"


def _get_tool_name(access: ToolAccess) -> str:
    if not isinstance(access.name, str):
        raise TypeError(f"ToolAccess.name must be a str, got {type(access.name).__name__}.")
    return access.name


def _fold_tool_name(name: str) -> str:
    """Fold the case and separators of `name`, so that a rule matches both admin.reset and its MCP alias admin_reset."""
    return fold_case(name).replace(".", "_").replace("/", "_")
