import json
import os
import re
from pathlib import Path

import attrs
import hypothesis
import pytest
import tomli_w
import torch

import lmloom
from support import ENCODERS, command, sentences, tiny

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The laws of our parts are slow if they change an option, train a model or export one."""
    for item in items:
        is_law = item.originalname == "test_our_own_parts"
        if is_law and re.search(r"=|-(resumes|learns|export)]", item.name):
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
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LMLOOM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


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

    Path("input.txt").write_text(sentences(200))
    Path("model.toml").write_text(tomli_w.dumps(tiny(data={"train": "input.txt", "test": 0.1})))
    return call


@pytest.fixture
def briefly(monkeypatch):
    """Every run takes two steps, whatever its spec says."""
    monkeypatch.setattr(attrs.fields(lmloom.Spec).train.type, "total_steps", lambda *_: 2)


@pytest.fixture(params=ENCODERS)
def encoder(request):
    return ENCODERS[request.param]


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def public_data(repository):
    folder = os.environ.get("LMLOOM_DATA")
    if not folder or not (repository / folder).is_dir():
        pytest.skip("LMLOOM_DATA does not name the folder of public corpora")
    return repository / folder
