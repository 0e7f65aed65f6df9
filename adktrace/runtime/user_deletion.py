"""Deletes a user from all of a runner's stores."""

from typing import cast

from adktrace.core.threads import run_in_thread
from adktrace.runtime.errors import SessionBusyError
from adktrace.runtime.invocation import Services, current_task_parent, session_lock_owners
from adktrace.services.user_deletion import UserDeletingService


async def delete_user_data(services: Services, app_name: str, user_id: str) -> None:
    """Implement `Runner.delete_user`."""
    # Sessions are first, because their running turns and tasks write to the other stores.
    stores = (services.sessions, services.memory, services.artifacts)
    for store in stores:
        if not hasattr(store, "delete_user"):
            raise NotImplementedError(
                f"{type(store).__name__} must define `async def delete_user(self, app_name, user_id)`. "
                "Nothing was deleted."
            )
    caller_keys = [owner.session_key for owner in session_lock_owners.get() if not owner.turn.ended]
    if any(key and key[:2] == (app_name, user_id) for key in (*caller_keys, current_task_parent.get())):
        raise SessionBusyError(
            "delete_user waits for the user's turns and tasks, so one of them cannot call it. Call it after the turn."
        )
    for store in stores:
        await cast(UserDeletingService, store).delete_user(app_name, user_id)
    await run_in_thread(lambda: services.directories.delete_user_directory(app_name, user_id))
