"""Permissions: evaluates a request against rules, grants, the sandbox and the prompter, in order of precedence."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

from adktrace.core.permissions import Access, Approval, FileAccess, PermissionRequest, WebAccess
from adktrace.core.steps import DecidedBy, ResourceKind
from adktrace.runtime.permissions.file_rules import MAX_PATH_LENGTH, ResolvedFile
from adktrace.runtime.permissions.prompters import Prompter, PrompterUnavailableError, run_prompter
from adktrace.runtime.permissions.rules import Resource, RuleSet, resolve_access
from adktrace.runtime.validation import FixedOptions, check_parameters
from adktrace.services.journal import StoredRequest
from adktrace.services.types import GrantStore, SessionKey, SessionService

logger = logging.getLogger("adktrace")


@dataclass(frozen=True, slots=True)
class Decision:
    """The result of one permission request.

    Attributes:
        allowed: Whether the access is allowed.
        decided_by: The source of the decision.
        rule: The text of the rule that decided the request or required the prompt.
        approver: The `by` value of the approval or grant.
        error: The exception that caused the denial, if `decided_by` is "error" or "malformed".
        request: With `suspend_for`, the request that a person has answered or must answer.
        is_pending: Whether `request` is unanswered, so that the turn must be suspended.
    """

    allowed: bool
    decided_by: DecidedBy
    rule: str | None = None
    approver: str | None = None
    error: Exception | None = None
    request: PermissionRequest | None = None
    is_pending: bool = False


class Permissions(FixedOptions):
    """The policy for the files, URLs and tools that an agent may access.

    The order of precedence is: `deny` rules, stored grants, `ask` rules, `allow` rules, the session directory, and
    then `prompter`. A tool call that matches no `deny` or `ask` rule runs without a decision.

    Args:
        allow: Rules for accesses that are allowed without a prompt.
        ask: Rules for accesses that require a prompt, unless a stored grant covers them.
        deny: Rules for accesses that are always denied.
        prompter: A sync or async function that takes a PermissionRequest and returns a bool or an Approval. If it is
            None, a request that requires a prompt is denied.
        timeout: Seconds to wait for `prompter` before denying the request, or None for no limit.
        suspend_for: If set, a request that requires a prompt is stored and suspends its turn or task, and `prompter`
            is not called. The request is denied if it is unanswered after this many seconds.

    Raises:
        TypeError: A rule or `prompter` has the wrong type or signature.
        ValueError: A rule is malformed, or `timeout` or `suspend_for` is not a positive number.
    """

    _fixed_options = ("allow", "ask", "deny", "suspend_for")
    _is_initialized = True
    suspend_for: float | None

    def __init__(
        self,
        allow: Iterable[Access] = (),
        ask: Iterable[Access] = (),
        deny: Iterable[Access] = (),
        prompter: Prompter | None = None,
        timeout: float | None = 120,
        suspend_for: float | None = None,
    ) -> None:
        if prompter is not None and (not callable(prompter) or isinstance(prompter, type)):
            raise TypeError(f"prompter must be a function that takes the request, or an instance, got {prompter!r}.")
        if prompter is not None:
            check_parameters("A prompter", prompter, "request")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"timeout must be a number of seconds above 0, or None for no limit, got {timeout!r}.")
        if suspend_for is not None and not (type(suspend_for) in (int, float) and 0 < suspend_for < inf):
            raise ValueError(f"suspend_for must be a finite number of seconds above 0, or None, got {suspend_for!r}.")
        vars(self)["suspend_for"] = suspend_for  # Assignment is rejected, because the runner validates it once.
        self._allow_rules = RuleSet("allow", allow)
        self._ask_rules = RuleSet("ask", ask)
        self._deny_rules = RuleSet("deny", deny)
        self.prompter = prompter
        self.timeout = timeout

    def guards_tool(self, name: str) -> bool:
        """Check whether a call to a tool requires a permission decision.

        Args:
            name: The tool name.

        Returns:
            True if a `deny` or `ask` rule matches `name`.
        """
        return self.denies_tool(name) or self._ask_rules.find_match(name) is not None

    def denies_tool(self, name: str) -> bool:
        """Check whether calls to a tool are always denied.

        Args:
            name: The tool name.

        Returns:
            True if a `deny` rule matches `name`.
        """
        return self._deny_rules.find_match(name) is not None

    def denies_access(self, access: Access, files_dir: Path | None) -> bool:
        """Check whether an access is always denied.

        Args:
            access: The requested access.
            files_dir: The session directory, which is the base of a relative path, or None.

        Returns:
            True if a `deny` rule matches `access`, or if it is malformed.
        """
        try:
            return self._deny_rules.find_match(resolve_access(access, files_dir).target) is not None
        except Exception:  # noqa: BLE001 - Fail closed.
            return True

    def describe(self, access: Access, files_dir: Path | None) -> tuple[ResourceKind, str, str]:
        """Describe an access for a permission step. A malformed `access` does not raise.

        Args:
            access: The requested access.
            files_dir: The session directory, which is the base of a relative path, or None.

        Returns:
            The resource kind, resource name and mode. A URL has its credentials and query removed.
        """
        try:
            resource = resolve_access(access, files_dir)
        except Exception:  # noqa: BLE001 - `decide` reports the error, and the step must still be recorded.
            return _describe_malformed_access(access)
        return resource.kind, resource.name, resource.mode

    async def decide(
        self,
        request: PermissionRequest,
        files_dir: Path | None,
        sessions: SessionService,
        on_prompt: Callable[[], object] | None = None,
        stored: StoredRequest | None = None,
    ) -> Decision:
        """Decide a permission request. Any error results in a denial; only cancellation propagates.

        Args:
            request: The request to decide.
            files_dir: The session directory, which is the sandbox and the base of a relative path, or None.
            sessions: The session service that stores grants.
            on_prompt: A function that is called immediately before the prompter, if the request requires a prompt.
            stored: The request for which this step suspended the turn. It applies only to an equal access and equal
                arguments, and only a `deny` rule takes precedence over it.

        Returns:
            The decision and its source.
        """
        try:
            resource = resolve_access(request.access, files_dir)
        except Exception as error:  # noqa: BLE001 - Fail closed; the decision carries the error.
            return Decision(False, "malformed", error=error)
        try:
            if rule := self._deny_rules.find_match(resource.target):
                return Decision(False, "rule", rule)
            request = replace(request, access=resource.access)
            if stored and (stored.request.access, stored.request.tool_args) == (request.access, request.tool_args):
                decision = await _decide_by_resolution(stored, resource, sessions.grants)
                return replace(decision, rule=stored.rule, request=stored.request)
            if grant := await sessions.grants.find_grant(_get_session_key(request), resource.grant_key):
                return Decision(True, "grant", approver=grant.by)
            ask_rule = self._ask_rules.find_match(resource.target)
            if ask_rule is None:
                if rule := self._allow_rules.find_match(resource.target):
                    return Decision(True, "rule", rule)
                if isinstance(resource.target, ResolvedFile) and resource.target.in_sandbox and not request.forced:
                    return Decision(True, "sandbox")
            return replace(await self._decide_by_prompt(request, resource, sessions.grants, on_prompt), rule=ask_rule)
        except Exception as error:  # noqa: BLE001 - Fail closed; the decision carries the error.
            return Decision(False, "error", error=error)

    async def _decide_by_prompt(
        self, request: PermissionRequest, resource: Resource, grants: GrantStore, on_prompt: Callable[[], object] | None
    ) -> Decision:
        if self.suspend_for is not None:
            request = replace(request, expires_at=request.created_at + self.suspend_for)
            return Decision(False, "user", request=request, is_pending=True)
        if self.prompter is None:
            return Decision(False, "no_prompter")
        if on_prompt is not None:
            on_prompt()
        result = await run_prompter(self.prompter, request, self.timeout)
        if result is None:
            return Decision(False, "timeout")
        if isinstance(result, PrompterUnavailableError):
            return Decision(False, "no_prompter")
        if isinstance(result, Exception):
            logger.warning("The prompter failed, so the request is denied.", exc_info=result)
            return Decision(False, "error", error=result)
        return await _apply_approval(result, request, resource, grants)


async def _decide_by_resolution(stored: StoredRequest, resource: Resource, grants: GrantStore) -> Decision:
    if stored.resolution is None:
        return Decision(False, "user", is_pending=True)
    if stored.resolution.approval is None:
        return Decision(False, "timeout")
    return await _apply_approval(stored.resolution.approval, stored.request, resource, grants)


async def _apply_approval(
    approval: Approval, request: PermissionRequest, resource: Resource, grants: GrantStore
) -> Decision:
    if approval.allow and approval.remember:
        try:
            await grants.add_grant(_get_session_key(request), approval.remember, resource.grant_key, approval.by)
        except Exception:
            logger.warning("Could not store the grant, so the approval applies to this request only.", exc_info=True)
    return Decision(approval.allow, "user", approver=approval.by)


def _get_session_key(request: PermissionRequest) -> SessionKey:
    return SessionKey(request.app_name, request.user_id, request.session_id)


def _describe_malformed_access(access: object) -> tuple[ResourceKind, str, str]:
    if isinstance(access, FileAccess):
        return "file", str(access.path)[:MAX_PATH_LENGTH], str(access.mode)
    if isinstance(access, WebAccess):
        url = str(access.url)
        # In a malformed URL, the text before an @ may be a password, and the text after a ? may be a token.
        before_query = re.split(r"[?#]", url, maxsplit=1)[0]
        redacted_url = before_query[url.rfind("@") + 1 :]
        return "web", redacted_url[:MAX_PATH_LENGTH], str(access.method or "GET")
    return "tool", f"<{type(access).__name__}>", "call"
