"""The error that prevents the sidecar from starting."""


class StartupError(Exception):
    """The sidecar cannot start. The message is one line that names the cause and the fix."""
