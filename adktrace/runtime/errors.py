"""The exceptions with which the runtime fails a turn or a tool call."""


class ModelCallLimitError(RuntimeError):
    """The turn required more model calls than `RunConfig.max_model_calls`."""


class CostLimitError(RuntimeError):
    """The turn required a model call after its cost had reached `RunConfig.max_cost_usd`."""


class InvalidValueError(ValueError):
    """A validation failure with separate messages for the model and for monitors.

    Args:
        message: The message for the model. It may quote input, so that the model can correct the value.
        private_message: The message for monitors, without input. Defaults to `message`.
    """

    def __init__(self, message: str, private_message: str | None = None) -> None:
        super().__init__(message)
        self.private_message = private_message


class OutputValidationError(InvalidValueError):
    """An agent's reply did not match its `output_schema`, and was truncated, refused or out of `output_retries`.

    Args:
        message: The validation errors, which may quote the reply.
        private_message: The message for monitors, without quotations. Defaults to `message`.
    """


class TemplateError(LookupError):
    """An instruction references a missing state key, or an artifact that is missing or is not UTF-8 text."""


class SessionBusyError(RuntimeError):
    """A turn started another turn in the session that it has locked, which would deadlock."""


class StreamTimeoutError(TimeoutError):
    """A turn was cancelled because its stream was not read for `RunConfig.stream_timeout` seconds."""


class JournalMismatchError(RuntimeError):
    """The agent's code has changed so that a turn's journal does not match it. The turn remains resumable."""


class UnknownResultError(RuntimeError):
    """A tool call was running when its turn was interrupted, and is not idempotent.

    Args:
        message: The message for the model.
    """

    def __init__(
        self,
        message: str = "The call was interrupted, so its result is unknown. It may or may not have taken effect.",
    ) -> None:
        super().__init__(message)


class PermissionDeniedError(PermissionError):
    """A permission that a tool call requires was denied."""


class InvalidArgumentsError(InvalidValueError):
    """The arguments of a tool call do not match the tool's schema."""


class UnknownToolError(LookupError):
    """The model called a tool that the agent does not have."""
