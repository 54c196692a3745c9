"""What an export may replace, and what is left when it is killed."""

import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest

import lmloom
from hub import load, save_random
from lmloom_huggingface import export
from lmloom_huggingface.folders import replacing

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links and file modes")


def files(folder):
    paths = (path for path in Path(folder).iterdir() if path.is_file() and path.name != ".lock")
    return {path.name: path.read_bytes() for path in paths}


@pytest.fixture
def old():
    save_random("bert", "bert")
    return load("bert")


@pytest.fixture
def new():
    save_random("gpt2")
    return load()


def test_only_an_earlier_export_is_replaced(old, new):
    Path("app").mkdir()
    Path("app/config.json").write_text('{"port": 80}')
    transformers_saved = export(old, "saved")
    save_random("bert", transformers_saved)
    for folder in ("app", "hub", transformers_saved):
        before = files(folder)
        with pytest.raises(lmloom.LmloomError, match="no earlier export"):
            export(new, folder, overwrite=True)
        assert files(folder) == before
    Path(export(old, "out"), "README.md").write_text("mine")
    assert files(export(new, "out", overwrite=True)) == files(export(new, "fresh")) | {
        "README.md": b"mine"
    }


def test_nothing_is_written_through_a_link(old, new):
    before = files(export(old, "elsewhere"))
    Path("out").mkdir()
    for name in before:
        Path("out", name).symlink_to(f"../elsewhere/{name}")
    Path("out/.lmloom-export").symlink_to("../elsewhere")
    assert files(export(new, "out", overwrite=True)) == files(export(new, "fresh"))
    assert files("elsewhere") == before


@pytest.mark.parametrize("mask", [0o022, 0o007])
def test_the_weights_get_the_umask(new, mask):
    before = os.umask(mask)
    try:
        export(new, "out")
    finally:
        os.umask(before)
    assert Path("out/model.safetensors").stat().st_mode & 0o777 == 0o666 & ~mask


@pytest.mark.parametrize("first", [False, True])
def test_a_kill_at_any_moment_leaves_one_whole_export_and_the_next_tidies(
    old, new, first, monkeypatch
):
    """A copy of the folder before each change to it is what a kill would have left."""
    before, after = {} if first else files(export(old, "out")), files(export(new, "fresh"))
    Path("out").mkdir(exist_ok=True)
    moments, copying = [], []

    def watched(change):
        def call(*args, **kwargs):
            if not copying:
                copying.append(True)
                moments.append(shutil.copytree("out", f"moment{len(moments)}", symlinks=True))
                copying.clear()
            return change(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "symlink", "link", "unlink", "rmdir", "mkdir", "chmod"):
            patch.setattr(os, name, watched(getattr(os, name)))
        export(new, "out", overwrite=True)
    assert [state for state, _ in itertools.groupby(map(files, moments))] == [before, after]
    for folder in moments:
        left = files(folder)
        with pytest.raises(KeyboardInterrupt), replacing(Path(folder), after):
            raise KeyboardInterrupt
        assert (files(folder), sorted(os.listdir(folder))) == (left, sorted(left))
        assert files(export(new, folder, overwrite=True)) == after


def test_a_hidden_backup_stays_and_the_export_leaves_nothing_hidden(new):
    shutil.copytree(export(new, "out"), "backup")
    Path("backup").rename("out/.previous").chmod(0o755)
    export(new, "out", overwrite=True)
    assert [path.name for path in Path("out").glob(".*")] == [".previous"]


def test_a_second_export_is_told_to_wait(new):
    with replacing(Path("out"), ()) as draft:
        with pytest.raises(lmloom.LmloomError, match="another export"):
            export(new, "out")
        assert draft.exists()


def test_a_file_system_without_links_will_do(old, new, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    export(old, "out")
    monkeypatch.setattr(os, "symlink", refuse)
    assert files(export(new, "out", overwrite=True)) == files(export(new, "fresh"))
