"""An agent runtime with traces, exact metrics and a debugger.

The public names are imported lazily, so a program loads only the modules that it uses.
"""

lazy from adktrace.core.content import Blob, Content, FunctionCall, FunctionResponse, Part
lazy from adktrace.core.events import Event
lazy from adktrace.core.model import (
    GenerationConfig,
    Model,
    ModelError,
    ModelRequest,
    ModelResponse,
    TextSink,
    ToolDeclaration,
    Usage,
)
lazy from adktrace.core.monitoring import Monitor, ReadonlyContext
lazy from adktrace.core.permissions import Approval, FileAccess, PermissionRequest, ToolAccess, WebAccess
lazy from adktrace.core.steps import (
    AgentDetail,
    ArtifactDetail,
    CallbackDetail,
    InvocationDetail,
    ModelDetail,
    PermissionDetail,
    StateChange,
    Step,
    StepError,
    TaskDetail,
    ToolDetail,
)
lazy from adktrace.models import ProviderModel
lazy from adktrace.runtime.agent import AgentResult, BaseAgent, InvocationContext
lazy from adktrace.runtime.builder import AgentBuilder
lazy from adktrace.runtime.callbacks import Plugin
lazy from adktrace.runtime.contexts import CallbackContext, ToolContext
lazy from adktrace.runtime.errors import (
    CostLimitError,
    JournalMismatchError,
    ModelCallLimitError,
    OutputValidationError,
    SessionBusyError,
    StreamTimeoutError,
    TemplateError,
)
lazy from adktrace.runtime.llm.agent import LlmAgent
lazy from adktrace.runtime.llm.compaction import Compaction
lazy from adktrace.runtime.llm.model_caller import ModelTimeoutError, RetryPolicy
lazy from adktrace.runtime.mcp.connection import McpError
lazy from adktrace.runtime.mcp.toolset import McpToolset
lazy from adktrace.runtime.permissions import Permissions, SessionPrompter, terminal_prompter
lazy from adktrace.runtime.runner import Runner
lazy from adktrace.runtime.state import State
lazy from adktrace.runtime.tasks.task_run import TaskContext
lazy from adktrace.runtime.tasks.temporal_backend import TemporalTaskBackend
lazy from adktrace.runtime.tools.agent_tools import AgentTool
lazy from adktrace.runtime.tools.base import Tool, Toolset
lazy from adktrace.runtime.tools.builtin import exit_loop, load_memory
lazy from adktrace.runtime.tools.function import FunctionTool, create_tool
lazy from adktrace.runtime.turn import RunConfig, TurnResult
lazy from adktrace.runtime.workflows import LoopAgent, ParallelAgent, SequentialAgent
lazy from adktrace.services.artifacts.in_memory import InMemoryArtifactService
lazy from adktrace.services.artifacts.object_store import ObjectStoreArtifactService
lazy from adktrace.services.memory.in_memory import InMemoryMemoryService
lazy from adktrace.services.memory.sql_service import DatabaseMemoryService
lazy from adktrace.services.sessions.in_memory import InMemorySessionService
lazy from adktrace.services.sessions.sql_service import DatabaseSessionService
lazy from adktrace.services.state_merge import StateConflictError
lazy from adktrace.services.types import Session, SessionKey, SessionLostError, TaskRecord, TaskSpec
lazy from adktrace.tracing import MetricsMonitor, TracingMonitor

__all__ = [
    "AgentBuilder",
    "AgentDetail",
    "AgentResult",
    "AgentTool",
    "Approval",
    "ArtifactDetail",
    "BaseAgent",
    "Blob",
    "CallbackContext",
    "CallbackDetail",
    "Compaction",
    "Content",
    "CostLimitError",
    "DatabaseMemoryService",
    "DatabaseSessionService",
    "Event",
    "FileAccess",
    "FunctionCall",
    "FunctionResponse",
    "FunctionTool",
    "GenerationConfig",
    "InMemoryArtifactService",
    "InMemoryMemoryService",
    "InMemorySessionService",
    "InvocationContext",
    "InvocationDetail",
    "JournalMismatchError",
    "LlmAgent",
    "LoopAgent",
    "McpError",
    "McpToolset",
    "MetricsMonitor",
    "Model",
    "ModelCallLimitError",
    "ModelDetail",
    "ModelError",
    "ModelRequest",
    "ModelResponse",
    "ModelTimeoutError",
    "Monitor",
    "ObjectStoreArtifactService",
    "OutputValidationError",
    "ParallelAgent",
    "Part",
    "PermissionDetail",
    "PermissionRequest",
    "Permissions",
    "Plugin",
    "ProviderModel",
    "ReadonlyContext",
    "RetryPolicy",
    "RunConfig",
    "Runner",
    "SequentialAgent",
    "Session",
    "SessionBusyError",
    "SessionKey",
    "SessionLostError",
    "SessionPrompter",
    "State",
    "StateChange",
    "StateConflictError",
    "Step",
    "StepError",
    "StreamTimeoutError",
    "TaskContext",
    "TaskDetail",
    "TaskRecord",
    "TaskSpec",
    "TemplateError",
    "TemporalTaskBackend",
    "TextSink",
    "Tool",
    "ToolAccess",
    "ToolContext",
    "ToolDeclaration",
    "ToolDetail",
    "Toolset",
    "TracingMonitor",
    "TurnResult",
    "Usage",
    "WebAccess",
    "create_tool",
    "exit_loop",
    "load_memory",
    "terminal_prompter",
]


def __dir__() -> list[str]:
    return __all__
