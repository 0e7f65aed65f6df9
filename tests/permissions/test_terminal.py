"""The terminal prompter on a real pseudo-terminal."""

import asyncio
import io
import os
import sys
from contextlib import suppress
from dataclasses import replace

import pytest

from adktrace.core.permissions import FileAccess, ToolAccess
from adktrace.runtime.permissions import Decision, Permissions, terminal, terminal_prompter
from tests.permissions.helpers import create_request, decide_access


class PseudoTerminal:
    """The master side of a pseudo-terminal."""

    def __init__(self, master_fd):
        self.master_fd = master_fd
        self.output = ""

    def send_input(self, text):
        os.write(self.master_fd, text.encode())

    async def wait_for_output(self, text, count=1):
        async with asyncio.timeout(30):
            while self.output.count(text) < count:
                await asyncio.sleep(0.005)
                with suppress(BlockingIOError):
                    self.output += os.read(self.master_fd, 65536).decode()


@pytest.fixture
def pty(monkeypatch):
    master_fd, slave_fd = os.openpty()
    os.set_blocking(master_fd, False)
    monkeypatch.setattr(terminal, "_terminal", terminal._Terminal())  # noqa: SLF001 - Resets process-wide state.
    with os.fdopen(slave_fd) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield PseudoTerminal(master_fd)
    os.close(master_fd)


def start_prompt(name):
    return asyncio.create_task(terminal_prompter(create_request(ToolAccess(name))))


@pytest.mark.parametrize(
    ("user_input", "allow", "remember"),
    [
        (" Yes \n", True, None),
        ("s\n", True, "session"),
        ("a\n", True, "user"),
        ("n\n", False, None),
        ("\n", False, None),
        ("\x04", False, None),
        ("yesterday\nno\n", False, None),
    ],
)
async def test_input_is_parsed_into_an_approval(pty, user_input, allow, remember):
    prompt_task = start_prompt("deploy")
    await pty.wait_for_output("Allow?")
    pty.send_input(user_input)
    approval = await prompt_task
    assert (approval.allow, approval.remember) == (allow, remember)


async def test_prompts_are_serialized_and_pending_input_is_discarded(pty):
    first, second = start_prompt("one"), start_prompt("two")
    await pty.wait_for_output("Allow?")
    await asyncio.sleep(0.15)
    pty.send_input("y\ny\n")
    assert (await first).allow
    await pty.wait_for_output("Allow?", 2)
    assert pty.output.index("call two") > pty.output.index("y\r\n")
    pty.send_input("n\n")
    assert not (await second).allow


async def test_late_input_does_not_approve_the_next_prompt(pty):
    expired = await decide_access(Permissions(prompter=terminal_prompter, timeout=0.2), ToolAccess("expired"))
    assert expired.decided_by == "timeout"
    prompt_task = start_prompt("next")
    await pty.wait_for_output("Allow? y2")
    pty.send_input("y\n")
    await pty.wait_for_output("this is a new one")
    assert not prompt_task.done()
    pty.send_input("y2\n")
    assert (await prompt_task).allow


async def test_arguments_are_truncated_individually(pty):
    request = replace(create_request(ToolAccess("mail")), tool_args={"body": "x" * 9000, "to": "eve\x1b"})
    prompt_task = asyncio.create_task(terminal_prompter(request))
    await pty.wait_for_output("Allow?")
    assert "x...\r\n  with:    to='eve\\x1b'\r\n" in pty.output
    pty.send_input("n\n")
    await prompt_task


async def test_control_characters_are_escaped(pty):
    control_text = "\x1b[2J\r\n  action:  read a\u202e\x9b\ud800"
    prompt_task = asyncio.create_task(
        terminal_prompter(create_request(FileAccess(control_text), reason=control_text * 1000, user=control_text))
    )
    await pty.wait_for_output("Allow?")
    lines = pty.output.strip().split("\r\n")
    assert len(lines) == 6
    assert all(line.isprintable() for line in lines)
    assert lines[4].endswith(r"\x1b[2J\r\n  action:  read a\u202e\x9b\ud800")
    pty.send_input("n\n")
    await prompt_task


@pytest.mark.parametrize("stdin", [None, io.StringIO("y\n")])
async def test_request_is_denied_if_stdin_is_not_a_terminal(monkeypatch, stdin):
    monkeypatch.setattr(sys, "stdin", stdin)
    assert await decide_access(Permissions(prompter=terminal_prompter), ToolAccess("a")) == Decision(
        False, "no_prompter"
    )
