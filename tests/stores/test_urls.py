"""URLs as people type them. None of these makes a request."""

from pathlib import Path

import pytest

from shardwise._files.storage import read_path
from shardwise._files.urls import without_credentials


@pytest.mark.parametrize("login", ["id:one/two", "id:one@two", "me@id:one/two@three", "one"])
def test_no_part_of_a_login_is_shown(login):
    assert without_credentials(f"See ftp://{login}@host/run.") == "See ftp://host/run."
    with pytest.raises(ValueError, match=r"^Cannot open s3://bucket/run\. Take the credentials"):
        read_path(f"s3://{login}@bucket/run", "save()")


@pytest.mark.parametrize("url", ["s3://", "s3://bucket//run", "s3://bucket/run?x", "file://"])
def test_a_url_that_would_go_astray_is_refused(url):
    with pytest.raises(ValueError, match=r"one slash|Leave out|names no folder"):
        read_path(url, "save()")


def test_the_case_of_a_scheme_and_localhost():
    assert read_path("MEMORY://Run", "save()") == read_path("memory://Run", "save()")
    for url in ("FILE:///runs/a", "file://localhost/runs/a"):
        assert read_path(url, "save()") == Path("/runs/a")
