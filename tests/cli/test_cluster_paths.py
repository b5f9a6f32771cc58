"""The mount check of cluster mode. tests/integration/test_yarn.py runs the path checks on YARN."""

import pytest

from spark_bw import InputError
from spark_bw.engines.spark import shared_disk

MOUNT_TABLE = """\
/dev/sda1 / ext4 rw 0 0
systemd-1 /mnt/team\\040share autofs rw 0 0
server:/export /mnt/team\\040share nfs4 rw 0 0
tmpfs /mnt/team\\040share/scratch tmpfs rw 0 0
"""


def test_only_a_network_mount_outlives_the_driver(tmp_path, monkeypatch):
    (mount_table := tmp_path / "mounts").write_text(MOUNT_TABLE)
    monkeypatch.setattr(shared_disk, "_MOUNT_TABLE", mount_table)
    monkeypatch.setattr(shared_disk, "has_remote_executors", lambda _: False)
    shared_disk.check_network_mount(None, "file:/mnt/team share/models/model.json")
    for path in ("/data/model.json", "/mnt/team shares/model.json", "/mnt/team share/scratch/model.json"):
        with pytest.raises(InputError, match="on the driver's disk"):
            shared_disk.check_network_mount(None, f"file:{path}")
