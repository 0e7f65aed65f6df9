"""The `erase` command."""

from adktrace.cli.client import SidecarClient, quote_path_segment
from adktrace.cli.output import CommandError, print_lines
from adktrace.sidecar.debugger.formatting import format_count
from adktrace.sidecar.storage.base import ErasureResult

ERASE_TIMEOUT_SECONDS = 3600
"""An erasure reads the whole store."""


def erase_user(client: SidecarClient, user_id: str) -> None:
    """Erase `user_id` from the sidecar of `client`, and print what was erased."""
    if not user_id:
        raise CommandError("--user is empty. Pass a user id.")
    document = client.fetch_json(f"/api/users/{quote_path_segment(user_id)}", "DELETE")
    result = client.parse_result(ErasureResult, document)
    print_lines(
        f"Erased {format_count(result.turns, 'turn')} and {format_count(result.spans, 'span')} from {client.url}.",
        "Copies that were forwarded or exported are not erased. Delete them where they are stored.",
    )
