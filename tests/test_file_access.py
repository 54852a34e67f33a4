import os
from unittest import mock

import pytest

from puna.files import replacing


@pytest.mark.skipif(os.name != "posix" or os.getuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("may_chown", [True, False])
def test_a_replaced_file_opens_to_no_other_group(tmp_path, monkeypatch, may_chown):
    path = tmp_path / "shared"
    path.touch()
    path.chmod(0o640)
    os.chown(path, 1234, 5678)
    if not may_chown:
        monkeypatch.setattr(os, "chown", mock.Mock(side_effect=PermissionError))
    with replacing(path) as partial:
        partial.write_text("new")
    status = path.stat()
    expected = (1234, 5678, 0o640) if may_chown else (0, os.getgid(), 0o600)
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == expected
