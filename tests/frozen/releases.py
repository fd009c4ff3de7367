"""The releases, whose files come from the git history."""

import io
import subprocess
import tarfile

import pytest

from tests.support.sidecars import ROOT

FORMAT_1 = "876f464"
"""The last release that wrote format 1."""
RELEASES = [FORMAT_1]


def check_out(commit, folder, *paths):
    done = subprocess.run(["git", "archive", commit, *paths], cwd=ROOT, capture_output=True)
    if done.returncode:
        pytest.fail(
            f"These tests use the commit {commit}, so they need the project's git history. In a "
            f"shallow clone, run `git fetch --unshallow`. Git said: {done.stderr.decode()}"
        )
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder
