"""The bundle gathers what the core and the plugins declare, and each of them works as a wheel."""

import json
import os
import re
import sysconfig
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.version import Version

from support import python, sentences

ROOT = Path(__file__).parents[1]
PLUGINS = {path.parent.name: path.parent for path in ROOT.glob("plugins/*/pyproject.toml")}
PACKAGES = {"core": ROOT / "core", **PLUGINS}


def settings(folder, name="pyproject.toml"):
    return tomllib.loads((folder / name).read_text())


def project(folder):
    return settings(folder)["project"]


def requirements(folder):
    return [Requirement(line) for line in project(folder)["dependencies"]]


def test_the_bundle_has_every_entry_point_dependency_and_extra():
    bundle, core = WheelBuilder(str(ROOT)).metadata.core, project(ROOT / "core")
    assert (project(ROOT)["version"], bundle.scripts) == (core["version"], core["scripts"])
    assert bundle.entry_points["lmloom"] == {name: f"lmloom_{name}" for name in PLUGINS}
    needed = {need for folder in PACKAGES.values() for need in requirements(folder)}
    external = {need for need in needed if not need.name.startswith("lmloom")}
    assert set(map(Requirement, bundle.dependencies)) == external
    assert len({need.name for need in external}) == len(external), "`make lowest` pins one version"
    extras = {name: set(lines) for name, lines in bundle.optional_dependencies.items()}
    assert "pytest" in extras.pop("dev")
    assert extras["serve"] >= {"uvicorn>=0.30"}
    assert extras.pop("all") == set().union(*extras.values())


@pytest.mark.parametrize("name", sorted(PLUGINS))
def test_a_plugin_needs_the_core_and_other_plugins_of_its_own_release(name):
    plugin, version = project(PLUGINS[name]), project(ROOT)["version"]
    assert (plugin["name"], plugin["version"]) == (f"lmloom-{name}", version)
    ours = [need for need in requirements(PLUGINS[name]) if need.name.startswith("lmloom")]
    assert "lmloom-core" in {need.name for need in ours}
    for need in ours:
        assert need.name.removeprefix("lmloom-") in PACKAGES
        assert version in need.specifier


def test_an_index_would_take_them_all():
    assert Version(project(ROOT)["version"]).local is None
    assert project(ROOT)["name"] not in {project(folder)["name"] for folder in PACKAGES.values()}
    assert not any(need.url for folder in PACKAGES.values() for need in requirements(folder))


def test_every_plugin_is_in_the_registry():
    assert set(settings(ROOT, "registry.toml")["plugins"]) == set(PLUGINS)


def test_an_editable_install_sees_the_source_of_every_package():
    with wheel(ROOT, "editable") as archive:
        (name,) = (file for file in archive.namelist() if file.endswith(".pth"))
        paths = archive.read(name).decode().splitlines()
    assert set(map(Path, paths)) == {folder / "src" for folder in PACKAGES.values()}


def wheel(folder, version="standard"):
    (path,) = WheelBuilder(str(folder)).build(directory="dist", versions=[version])
    return zipfile.ZipFile(path)


def sources(*folders):
    files = [(path, folder) for folder in folders for path in (folder / "src").rglob("*.*")]
    return {p.relative_to(f / "src").as_posix() for p, f in files if p.suffix != ".pyc"}


@pytest.mark.parametrize("name", ["bundle", *sorted(PACKAGES)])
def test_the_wheel_of_an_sdist_holds_all_of_its_source_the_licence_and_nothing_else(name):
    (path,) = SdistBuilder(str(PACKAGES.get(name, ROOT))).build(directory="dist")
    with tarfile.open(path) as sdist:
        sdist.extractall("unpacked", filter="data")
    with wheel(*Path("unpacked").absolute().iterdir()) as archive:
        files = {file for file in archive.namelist() if ".dist-info/" not in file}
        (licence,) = (file for file in archive.namelist() if file.endswith("/LICENSE"))
        assert archive.read(licence) == (ROOT / "LICENSE").read_bytes()
    assert files == sources(*(PACKAGES.values() if name == "bundle" else [PACKAGES[name]]))


@pytest.mark.slow
def test_the_wheels_that_the_install_page_picks_train_its_spec_and_generate():
    page = (ROOT / "docs/guides/install.md").read_text()
    picked = [*re.findall(r"\./plugins/(\w+)", page), "devkit"]
    for name in ["core", *picked]:
        with wheel(PACKAGES[name]) as archive:
            archive.extractall("site")
    for installed in Path(sysconfig.get_path("purelib")).iterdir():
        if "lmloom" not in installed.name and not Path("site", installed.name).exists():
            Path("site", installed.name).symlink_to(installed)

    def command(*arguments):
        environment = os.environ | {"PYTHONPATH": "site"}
        return json.loads(python("-S", "-m", "lmloom", *arguments, "--json", env=environment))

    Path("input.txt").write_text(sentences(100))
    Path("model.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    assert {part["plugin"] for part in command("list")["parts"]} == set(picked)
    assert command("plugin", "new", "mine", "--kind=encoder", "--name=mine")
    assert project(Path("mine"))["dependencies"] == ["lmloom-core>=0.3"]
    assert project(Path("mine"))["optional-dependencies"]["test"] == ["lmloom-devkit", "pytest"]
    trained = command("train", "model.toml", "--out=run", "--set=train.steps=20")
    assert trained["validation"]["perplexity"] < 257
    assert "text" in command("generate", "run", "--max-tokens=2")
