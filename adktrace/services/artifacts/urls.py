"""Parsing of artifact directory paths and bucket URLs."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit
from urllib.request import url2pathname

from adktrace.core.text import strip_quotes
from adktrace.services.artifacts.backends import DirectoryBackend, ObjectBackend
from adktrace.services.locations import is_path, normalize_location

_CANONICAL_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}
_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
}
_FORMAT_HINT = 'Use a directory path, "s3://bucket/prefix" or "gs://bucket/prefix".'


def create_object_backend(folder_or_url: str | os.PathLike[str], options: dict[str, Any]) -> ObjectBackend:
    """Return the backend for `folder_or_url`. Error messages omit URLs, which may contain credentials."""
    location = normalize_location(folder_or_url, "folder_or_url", _FORMAT_HINT)
    if is_path(location):
        return _create_directory_backend(location, options)
    url = urlsplit(location)
    if url.scheme == "file":
        path = url2pathname(("" if url.netloc == "localhost" else url.netloc) + url.path)
        return _create_directory_backend(path, options)
    if url.scheme in _CANONICAL_SCHEMES:
        return _create_bucket_backend(url, options)
    if url.scheme in ("http", "https"):
        raise ValueError(
            f'folder_or_url has the scheme {url.scheme!r}. Use "s3://bucket/prefix", and pass the server as endpoint=.'
        )
    if url.netloc:
        raise ValueError(f"folder_or_url has the unsupported scheme {url.scheme!r}. {_FORMAT_HINT}")
    raise ValueError(f"folder_or_url is not a valid URL. {_FORMAT_HINT} If it is a path, prefix it with ./")


def _create_directory_backend(path: str, options: dict[str, Any]) -> ObjectBackend:
    if options:
        raise TypeError(
            f"options apply only to a bucket URL, but folder_or_url is a path. Remove {', '.join(options)}."
        )
    directory = Path(path).expanduser().resolve()
    if directory.is_file():
        raise ValueError(f"folder_or_url must name a directory, but {directory} is a file. {_FORMAT_HINT}")
    return DirectoryBackend(directory)


def _create_bucket_backend(url: SplitResult, options: dict[str, Any]) -> ObjectBackend:
    from adktrace.services.artifacts.bucket import BucketBackend  # Requires the object-store extra.

    if not url.netloc:
        raise ValueError(f"folder_or_url has no bucket name. {_FORMAT_HINT}")
    if url.query or url.fragment or {"@", ":"} & set(url.netloc):
        raise ValueError(
            "folder_or_url must contain only a bucket and a prefix. "
            "Pass other settings as options, such as endpoint=, region=, access_key_id= and secret_access_key=."
        )
    scheme, prefix = _CANONICAL_SCHEMES[url.scheme], "/".join(filter(None, url.path.split("/")))
    # An option whose value is None, such as a result of os.environ.get, counts as omitted.
    options = {
        name: strip_quotes(value) if isinstance(value, str) else value
        for name, value in options.items()
        if value is not None
    }
    endpoints = [value for name, value in options.items() if "endpoint" in name or name.endswith("base_url")]
    endpoints = endpoints or [value for name in _ENDPOINT_VARIABLES[scheme] if (value := os.environ.get(name))]
    endpoint_schemes = {urlsplit(endpoint).scheme for endpoint in endpoints}
    if endpoint_schemes - {"http", "https"}:
        raise ValueError("The object store endpoint must start with https:// or http://.")
    if "http" in endpoint_schemes:  # An explicit http:// endpoint is consent to unencrypted requests.
        options["client_options"] = {"allow_http": True} | options.get("client_options", {})
    return BucketBackend(f"{scheme}://{url.netloc}/{prefix}", options)
