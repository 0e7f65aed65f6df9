"""Decides permission requests by rule, stored grant, sandbox or prompter."""

from adktrace.runtime.permissions.policy import Decision, Permissions
from adktrace.runtime.permissions.session_prompter import SessionPrompter
from adktrace.runtime.permissions.terminal import terminal_prompter

__all__ = ["Decision", "Permissions", "SessionPrompter", "terminal_prompter"]
