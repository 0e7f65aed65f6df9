"""The web service. Workers are stateless, so any worker can handle any request."""

import asyncio
import hashlib
import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from assistant import create_assistant
from fastapi import Body, Cookie, Depends, FastAPI, Form, HTTPException, Response, UploadFile
from fastapi.responses import FileResponse
from keyword_model import KeywordModel

from adktrace import (
    Approval,
    Blob,
    Content,
    DatabaseSessionService,
    ModelCallLimitError,
    ModelError,
    ObjectStoreArtifactService,
    Part,
    Permissions,
    RunConfig,
    Runner,
    ToolAccess,
    TracingMonitor,
)

APP_NAME = "document-assistant"
MAX_UPLOAD_BYTES = 10_000_000
APPROVAL_TIMEOUT_SECONDS = 86_400
RESUME_INTERVAL_SECONDS = 30
CONFIG = RunConfig(save_input_blobs_as_artifacts=True, max_model_calls=100)

logger = logging.getLogger(__name__)
sessions = DatabaseSessionService(os.environ["DATABASE_URL"])
runner = Runner(
    create_assistant(os.environ.get("MODEL") or KeywordModel()),
    app_name=APP_NAME,
    session_service=sessions,
    artifact_service=ObjectStoreArtifactService(os.environ["ARTIFACTS"]),
    permissions=Permissions(ask=[ToolAccess("add_to_library")], suspend_for=APPROVAL_TIMEOUT_SECONDS),
    monitors=[TracingMonitor()],
)


async def resume_turns_periodically() -> None:
    """Resume the turns whose request has expired, or whose worker stopped after the answer."""
    while True:
        try:
            requests = await runner.approvals.list_resumable()
        except ConnectionError:
            logger.exception("The resumable turns could not be listed.")
            requests = []
        for request in requests:
            try:
                await runner.resume(request.turn_id, user_id=request.user_id, session_id=request.session_id)
            except Exception:
                logger.exception("The turn %s could not be resumed.", request.turn_id)
        await asyncio.sleep(RESUME_INTERVAL_SECONDS)


@asynccontextmanager
async def manage_worker(app: FastAPI) -> AsyncIterator[None]:
    async with asyncio.TaskGroup() as group:
        resumer = group.create_task(resume_turns_periodically())
        yield
        resumer.cancel()
    await runner.close()
    await sessions.close()


app = FastAPI(lifespan=manage_worker)


async def get_user_id(secret: Annotated[str, Cookie()]) -> str:
    """Derive the user id from the cookie, hashed because the id appears in traces. Replace this with your login."""
    return hashlib.sha256(secret.encode()).hexdigest()[:32]


UserId = Annotated[str, Depends(get_user_id)]


@app.get("/")
async def get_page(secret: Annotated[str | None, Cookie()] = None) -> Response:
    response = FileResponse(Path(__file__).with_name("page.html"), headers={"x-frame-options": "deny"})
    if secret is None:
        response.set_cookie("secret", secrets.token_urlsafe(), httponly=True, samesite="lax")
    return response


async def parse_message(text: Annotated[str, Form()], files: list[UploadFile] | None = None) -> Content:
    if sum(file.size or 0 for file in files or ()) > MAX_UPLOAD_BYTES:
        raise HTTPException(413, f"files must total at most {MAX_UPLOAD_BYTES:,} bytes.")
    blobs = [Blob(await file.read(), file.content_type, file.filename) for file in files or () if file.filename]
    return Content("user", [Part(text=text), *(Part(inline_data=blob) for blob in blobs)])


@app.post("/chats/{chat_id}/messages")
async def send_message(
    chat_id: str, user_id: UserId, content: Annotated[Content, Depends(parse_message)]
) -> AsyncIterator[dict[str, Any]]:
    """Stream the response as JSON lines. It ends if the turn suspends. Closing the connection cancels the turn."""
    try:
        async with runner.stream(content, user_id=user_id, session_id=chat_id, config=CONFIG) as events:
            async for event in events:
                yield {"text": event.text, "partial": event.partial, "restarts": event.restarts}
    except (ModelError, ModelCallLimitError) as error:
        yield {"error": str(error)}


@app.get("/chats/{chat_id}/messages")
async def list_messages(chat_id: str, user_id: UserId) -> list[dict[str, str]]:
    session = await runner.get_session(user_id=user_id, session_id=chat_id)
    events = session.events if session else ()
    return [{"author": event.author, "text": event.text} for event in events if event.text and event.author != "system"]


@app.get("/chats/{chat_id}")
async def get_status(chat_id: str, user_id: UserId) -> dict[str, Any]:
    """Return the pending approvals, tasks and files. The page polls this route."""
    approvals = await runner.approvals.pending(user_id=user_id, session_id=chat_id)
    tasks = await runner.tasks.list(user_id=user_id, session_id=chat_id)
    return {
        "model": os.environ.get("MODEL") or "a scripted keyword matcher, not a language model",
        "approvals": [{"id": request.id, "action": request.action, "args": request.tool_args} for request in approvals],
        "tasks": [{"id": task.id, "title": task.title, "status": task.status, "done": task.done} for task in tasks],
        "files": await runner.list_artifacts(user_id=user_id, session_id=chat_id),
    }


@app.post("/chats/{chat_id}/approvals/{request_id}", status_code=204)
async def answer_approval(
    chat_id: str, request_id: str, user_id: UserId, allow: Annotated[bool, Body(embed=True)]
) -> None:
    """Store the answer and resume the turn, which another worker may have started."""
    ids: dict[str, Any] = {"user_id": user_id, "session_id": chat_id}
    turn_ids = {request.id: request.turn_id for request in await runner.approvals.pending(**ids)}
    if request_id not in turn_ids or not await runner.approvals.answer(request_id, Approval(allow, by=user_id), **ids):
        raise HTTPException(404, "request_id does not identify a pending request.")
    try:
        await runner.resume(turn_ids[request_id], **ids)
    except (ModelError, ModelCallLimitError) as error:
        raise HTTPException(502, str(error)) from None


@app.delete("/tasks/{task_id}", status_code=204)
async def cancel_task(task_id: str, user_id: UserId) -> None:
    if not await runner.tasks.cancel(task_id, user_id=user_id):
        raise HTTPException(404, "task_id does not identify a running task.")


@app.get("/chats/{chat_id}/file")
async def download_file(chat_id: str, name: str, user_id: UserId) -> Response:
    part = await runner.load_artifact(name, user_id=user_id, session_id=chat_id)
    if part is None:
        raise HTTPException(404, "name does not identify a file in this chat.")
    # Never use the file's own MIME type: an uploaded HTML page would run scripts with this site's origin.
    return Response(
        part.as_bytes(), media_type="application/octet-stream", headers={"content-disposition": "attachment"}
    )
