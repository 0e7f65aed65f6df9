from tests.services.conftest import create_service, peer, postgres, sessions, url, url_or_none

__all__ = ["create_service", "peer", "postgres", "sessions", "url", "url_or_none"]
