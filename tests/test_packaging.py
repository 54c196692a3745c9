"""The bundle repeats what the core and the plugins declare, and each of them works as a wheel."""

import json
import os
import sysconfig
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
import tomli_w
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


def test_the_bundle_repeats_every_entry_point_and_dependency():
    bundle, core, points = project(ROOT), project(ROOT / "core"), {}
    for folder in PLUGINS.values():
        points |= project(folder)["entry-points"]["lmloom"]
    needed = {each for folder in PACKAGES.values() for each in project(folder)["dependencies"]}
    assert bundle["entry-points"]["lmloom"] == points
    assert set(bundle["dependencies"]) == {n for n in needed if not n.startswith("lmloom")}
    assert (bundle["version"], bundle["scripts"]) == (core["version"], core["scripts"])


def test_the_bundle_has_every_extra_and_one_that_holds_them_all():
    extras = {}
    for folder in PLUGINS.values():
        extras |= project(folder).get("optional-dependencies", {})
    bundle = project(ROOT)["optional-dependencies"]
    assert {name: bundle[name] for name in extras} == extras
    assert bundle["all"] == sorted(each for needed in extras.values() for each in needed)


@pytest.mark.parametrize("name", sorted(PLUGINS))
def test_a_plugin_needs_the_core_of_its_own_release(name):
    requirements = map(Requirement, project(PLUGINS[name])["dependencies"])
    (ours,) = (each for each in requirements if each.name.startswith("lmloom"))
    assert (ours.name, project(PLUGINS[name])["name"]) == ("lmloom-core", f"lmloom-{name}")
    assert project(ROOT / "core")["version"] in ours.specifier
    assert project(PLUGINS[name])["version"] == project(ROOT)["version"]


def test_an_index_would_take_them_all():
    projects = [project(folder) for folder in (ROOT, *PACKAGES.values())]
    assert len({each["name"] for each in projects}) == len(projects)
    for each in projects:
        assert Version(each["version"]).local is None
        assert not any(Requirement(needed).url for needed in each["dependencies"])


def test_every_plugin_is_in_the_registry_and_under_the_checks():
    assert set(settings(ROOT, "registry.toml")["plugins"]) == set(PLUGINS)
    tools, modules = settings(ROOT)["tool"], {f"lmloom_{name}" for name in PLUGINS}
    forbidden, _, independent, _ = tools["importlinter"]["contracts"]
    assert set(forbidden["forbidden_modules"]) == set(independent["modules"]) == modules
    assert set(tools["mypy"]["packages"]) == {"lmloom", *modules}
    assert set(tools["importlinter"]["root_packages"]) == {"lmloom", *modules}


def wheel(folder):
    (path,) = WheelBuilder(str(folder)).build(directory="dist", versions=["standard"])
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


def test_the_core_trains_with_hand_picked_plugins():
    picked = ["data", "objectives", "optimizers", "projections", "recurrent", "tokenizers"]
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
    parts = {"tokenizer": "char", "encoder": "lstm", "projection": "softmax", "objective": "mle"}
    spec = {"data": {"type": "text", "train": "input.txt"}, "optimizer": "adamw", **parts}
    Path("model.toml").write_text(tomli_w.dumps(spec))
    assert {part["plugin"] for part in command("list")["parts"]} == set(picked)
    assert command("plugin", "new", "mine", "--kind=encoder", "--name=mine")
    assert project(Path("mine"))["dependencies"] == ["lmloom-core>=0.2"]
    assert command("train", "model.toml", "--out=run")["validation"]["perplexity"] < 257
