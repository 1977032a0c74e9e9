"""Listings and tables behind the one interface for sources."""

import os

import pytest

from lensq.data.fetch import read_file
from lensq.data.sources.formats import list_files, source_for
from lensq.protocol.batch import Skipped
from lensq.protocol.errors import JobError


def test_a_walk_ends_on_looping_links_and_passes_over_pipes(tmp_path):
    (tmp_path / "a.png").touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "broken.png").symlink_to("nowhere")
    (tmp_path / "self.png").symlink_to("self.png")
    os.mkfifo(tmp_path / "pipe")
    own = [tmp_path / "own" / "self.png"]
    found, skipped = list_files([str(tmp_path), str(tmp_path / "a.png")], own)
    assert found == [str(tmp_path / x) for x in ("a.png", "broken.png", "self.png")]
    assert skipped == Skipped(count=1, example=str(tmp_path / "pipe"))
    with pytest.raises(JobError, match="symbolic links"):
        read_file(found[2])


def test_names_that_are_not_utf8_are_listed_and_skipped(tmp_path):
    for name in (b"\xff.png", b".\xff"):
        (tmp_path / os.fsdecode(name)).write_bytes(b"content")
    [name], skipped = list_files([str(tmp_path)])
    assert read_file(name) == b"content"
    assert skipped.count == 1


def test_recycle_bins_and_snapshots_are_skipped_unless_they_are_named(tmp_path, s3, bucket):
    bins = ["$RECYCLE.BIN", "$Recycle.Bin", "RECYCLER", "#recycle", "@Recycle", "#snapshot"]
    bins += ["@Recently-Snapshot", "~snapshot", ".Trash-1000", "System Volume Information"]
    own = ["recycled", "snapshots", "trash"]
    for name in bins + own:
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").touch()
        s3.put_object(Bucket=bucket, Key=f"{name}/a.png", Body=b"")
    for root in (tmp_path, f"s3://{bucket}"):
        found, skipped = list_files([str(root)])
        assert found == [f"{root}/{x}/a.png" for x in own]
        assert skipped.count == len(bins)
        assert len(list_files([f"{root}/#recycle"])[0]) == 1


def test_an_s3_name_is_a_folder_or_one_object_and_never_a_look_alike(s3, bucket):
    for key in ("in/", "in/a.png", "in/.hidden", "inner/b.png"):
        s3.put_object(Bucket=bucket, Key=key, Body=b"")
    found, _ = list_files([f"s3://{bucket}/in", f"s3://{bucket}/inner/b.png"])
    assert found == [f"s3://{bucket}/in/a.png", f"s3://{bucket}/inner/b.png"]


def test_a_table_has_the_same_rows_on_disk_and_in_s3(tmp_path, s3, bucket):
    table = b'{"custom_id": "a", "image_url": "s3://b/a.png"}\n'
    (tmp_path / "rows.JSONL").write_bytes(table)
    s3.put_object(Bucket=bucket, Key="rows.JSONL", Body=table)
    for root in (tmp_path, f"s3://{bucket}"):
        assert [row.custom_id for row in source_for(f"{root}/rows.JSONL").rows()] == ["a"]
