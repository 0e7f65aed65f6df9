"""Access types, permission requests and approvals."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from adktrace.core.immutable import EMPTY, freeze

FileMode = Literal["read", "write", "delete", "list"]
Remember = Literal["session", "user", "global"]


_UNSET = sentinel("_UNSET")


@dataclass(frozen=True, slots=True, init=False)
class FileAccess:
    """Access to a file or directory, as a request or as a rule.

    Attributes:
        path: The path. In a rule, it may be a glob pattern.
        mode: "read", "write", "delete" or "list". The default is "read". In a rule, "*" matches every mode.
        mode_is_default: True if `mode` was omitted. A deny or ask rule then matches every mode. It is not compared,
            because a request for the default mode is a request to read.
    """

    path: str
    mode: FileMode = "read"
    mode_is_default: bool = field(default=False, compare=False)

    def __init__(self, path: str, mode: FileMode | _UNSET = _UNSET, *, mode_is_default: bool = False) -> None:
        object.__setattr__(self, "path", path)
        object.__setattr__(self, "mode", "read" if mode is _UNSET else mode)
        # `dataclasses.replace` passes both fields, and a copy with another path must match the same modes.
        object.__setattr__(self, "mode_is_default", mode is _UNSET or (mode_is_default and mode == "read"))


@dataclass(frozen=True, slots=True)
class WebAccess:
    """Access to a URL, as a request or as a rule.

    Attributes:
        url: The URL. In a rule, it may be a pattern.
        method: The HTTP method. None means GET, except in a deny or ask rule, where it matches every method.
    """

    url: str
    method: str | None = None


@dataclass(frozen=True, slots=True)
class ToolAccess:
    """Access to a tool, as a request or as a rule.

    Attributes:
        name: The tool name. In a rule, it may be a pattern.
    """

    name: str


Access = FileAccess | WebAccess | ToolAccess


@dataclass(frozen=True, slots=True)
class PermissionRequest:
    """The request that a prompter receives.

    Attributes:
        id: The unique id of the request.
        access: The requested access.
        reason: The tool's explanation for the user.
        app_name: The runner's `app_name`.
        user_id: The id of the user.
        session_id: The id of the session. In a background task, it is the session that spawned the task.
        turn_id: The id of the turn.
        agent_name: The name of the running agent.
        tool_name: The name of the requesting tool.
        forced: True if the tool passed `force_prompt=True`.
        tool_args: The arguments of the tool call, or None outside a tool call.
        labels: The labels of the turn.
        task_id: The id of the background task that made the request, or "".
        created_at: The time of the request, in seconds since the epoch.
        expires_at: With `suspend_for`, the time at which the request is denied if it is unanswered. Otherwise None.
    """

    id: str
    access: Access
    reason: str
    app_name: str
    user_id: str
    session_id: str
    turn_id: str = ""
    agent_name: str = ""
    tool_name: str = ""
    forced: bool = False
    tool_args: Mapping[str, Any] | None = None
    labels: Mapping[str, str] = field(default_factory=lambda: EMPTY)
    task_id: str = ""
    created_at: float = 0.0
    expires_at: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "tool_args", freeze(self.tool_args))
        object.__setattr__(self, "labels", freeze(self.labels))

    @property
    def action(self) -> str:
        """A description of `access`, such as "write /srv/report.md", "GET https://example.com/" or "call deploy"."""
        access = self.access
        if isinstance(access, FileAccess):
            return f"{access.mode} {access.path}"
        if isinstance(access, WebAccess):
            return f"{access.method or 'GET'} {access.url}"
        return f"call {access.name}"


@dataclass(frozen=True, slots=True)
class Approval:
    """A prompter's decision on a permission request.

    Attributes:
        allow: Whether the access is allowed.
        remember: If `allow` is True, the scope of the stored grant: "session", "user" or "global". None stores none.
        by: The approver, as recorded in the permission step.
    """

    allow: bool
    remember: Remember | None = None
    by: str | None = None
