import stat
from pathlib import Path

import pytest
from obstore.exceptions import PermissionDeniedError

from adktrace import ObjectStoreArtifactService, Part
from tests.services.helpers import KEY

TEXT = Part(text="text")


@pytest.mark.parametrize("location", ["a b", Path("a b"), "~/a b/", "file://{directory}/a%20b", '\ufeff"./a b"\r\n'])
async def test_directory_is_owner_only(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a b").mkdir(0o755)
    location = location.format(directory=tmp_path) if isinstance(location, str) else location
    await ObjectStoreArtifactService(location).save(KEY, "../../x", TEXT)
    modes = {str(path.relative_to(tmp_path)): stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*/*")}
    assert modes == {"a b/adktrace-artifacts": 0o700}


async def test_equivalent_urls_resolve_to_same_prefix(s3):
    url = s3.generate_url()
    url_variants = [url, f"{url}/", f" '{url}'\r\n", url.replace("s3:", "S3:"), url.replace("s3:", "s3a:"), f"{url}//"]
    services = [
        ObjectStoreArtifactService(url_variant, **s3.options, session_token=None) for url_variant in url_variants
    ]
    assert [await service.save(KEY, "a", TEXT) for service in services] == list(range(len(url_variants)))


@pytest.mark.parametrize("template", ["{}\n", '\ufeff"{}"\r\n'])
async def test_options_are_stripped_of_quotes_and_whitespace(s3, template):
    options = {name: template.format(value) if isinstance(value, str) else value for name, value in s3.options.items()}
    assert await ObjectStoreArtifactService(s3.generate_url(), **options).save(KEY, "a", TEXT) == 0


async def test_endpoint_is_read_from_environment(s3, monkeypatch):
    options = dict(s3.options)
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    monkeypatch.setenv("AWS_ENDPOINT", options.pop("endpoint"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options["endpoint"])
    assert await ObjectStoreArtifactService(s3.generate_url(), **options).save(KEY, "a", TEXT) == 0


async def test_missing_bucket_and_invalid_credentials_raise(s3, gcs):
    with pytest.raises(FileNotFoundError, match="bucket in folder_or_url does not exist"):
        await ObjectStoreArtifactService("gs://other", **gcs.options).load(KEY, "a")
    with pytest.raises(PermissionDeniedError) as error_info:
        await ObjectStoreArtifactService(s3.generate_url(), **s3.options | {"secret_access_key": "hunter2"}).load(
            KEY, "a"
        )
    assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("", "empty"),
        (None, "empty"),
        ("s3://", "no bucket"),
        ("s3:/bucket", "no bucket"),
        (Path("s3://bucket"), "no bucket"),
        ("s3://key:hunter2@bucket", "as options"),
        ("s3://bucket?secret_access_key=hunter2", "as options"),
        ("http://127.0.0.1/bucket", "endpoint="),
        ("ftp://u:hunter2@127.0.0.1/", "ftp"),
        ("$BUCKET", "not a valid URL"),
        (__file__, "a file"),
    ],
)
def test_invalid_location_raises_and_creates_no_file(location, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message) as error_info:
        ObjectStoreArtifactService(location)
    assert "hunter2" not in str(error_info.value)
    assert list(tmp_path.iterdir()) == []


def test_endpoint_without_scheme_raises(gcs):
    options = gcs.options | {"base_url": gcs.options["base_url"].removeprefix("http://")}
    with pytest.raises(ValueError, match="must start with https://"):
        ObjectStoreArtifactService(gcs.generate_url(), **options)
