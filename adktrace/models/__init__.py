"""Real model providers behind the Model protocol."""

from adktrace.models.provider_model import ProviderModel, resolve_model

__all__ = ["ProviderModel", "resolve_model"]
