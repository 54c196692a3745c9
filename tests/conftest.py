import contextlib
import gc
import io
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import attrs
import hypothesis
import pytest
import tomli_w
import torch

import lmloom
from support import ENCODERS, RARER_ENCODERS, command, sentences, slow_except, tiny, train


def pytest_configure(config):
    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=20 if config.option.markexpr == "not slow" else 60,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    hypothesis.settings.load_profile("seeded")
    # The command tunes the garbage collector and the allocator, which makes every test faster.
    with contextlib.redirect_stdout(io.StringIO()):
        command("--version")


def pytest_collection_finish():
    gc.freeze()


def pytest_collection_modifyitems(items):
    """The laws of our parts are slow if they change an option, or take many passes or a save."""
    for item in items:
        is_law = item.originalname == "test_our_own_parts"
        if is_law and re.search(r"=|-(resumes|learns|export|greedy|heads|recomputes)]", item.name):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_sessionfinish(session):
    """Asking for the GPU tests fails if every one of them is skipped."""
    config = session.config
    if (
        config.option.markexpr != "gpu"
        or config.option.collectonly
        or hasattr(config, "workerinput")
    ):
        return
    if not config.pluginmanager.get_plugin("terminalreporter").stats.get("passed"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_no_wait_for_the_disk(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)  # Only a power cut could tell.
        patch.setenv("LMLOOM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def tmp_path(tmp_path_factory):
    """pytest's own would list the folders of all earlier tests, to number the new one."""
    return Path(tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp()))


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LMLOOM_REGISTRY", "")


@pytest.fixture
def cli(capsys):
    def call(*arguments, status=0):
        ended_with = command(*arguments)
        output = capsys.readouterr()
        assert ended_with == status, output.err
        if "--json" in arguments and not status:
            return [
                json.loads(line, parse_constant=pytest.fail) for line in output.out.splitlines()
            ]
        return output.err if status > 1 else output.out

    write_first_spec(Path())
    return call


def write_first_spec(folder):
    (folder / "input.txt").write_text(sentences(200))
    spec = tiny(data={"train": "input.txt", "test": 0.1})
    (folder / "model.toml").write_text(tomli_w.dumps(spec))


@pytest.fixture(scope="session")
def _first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    write_first_spec(folder)
    train(folder / "model.toml", folder / "run")
    return folder / "run"


@pytest.fixture
def run(_first_run):
    """The folder "run", as the model.toml of `cli` trains it."""
    return shutil.copytree(_first_run, "run")


@pytest.fixture
def small_chunks(monkeypatch):
    """A CPU makes logits for 128 rows at a time, as it would with a large vocabulary."""
    monkeypatch.setattr("lmloom._model.output._LOGITS", {"cpu": 1})


@pytest.fixture
def briefly(monkeypatch):
    """Every run takes two steps, whatever its spec says."""
    monkeypatch.setattr(attrs.fields(lmloom.Spec).train.type, "total_steps", lambda *_: 2)


@pytest.fixture(params=slow_except(ENCODERS, "transformer", "lstm"))
def encoder(request):
    return ENCODERS[request.param]


@pytest.fixture(params=ENCODERS | RARER_ENCODERS)
def any_encoder(request):
    return (ENCODERS | RARER_ENCODERS)[request.param]


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def public_data(repository):
    folder = os.environ.get("LMLOOM_DATA")
    if not folder or not (repository / folder).is_dir():
        pytest.skip("LMLOOM_DATA does not name the folder of public corpora")
    return repository / folder
