import json
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernelwright import checkup
from kernelwright.base.files import home
from kernelwright.cli.main import app


def checked():
    result = CliRunner().invoke(app, ["doctor", "--json"])
    return result.exit_code, {each["name"]: each for each in json.loads(result.stdout)["checks"]}


def test_a_working_machine(device):
    status, checks = checked()
    assert status == 0
    assert all(checks[name]["works"] for name in ("store", "C++ compiler", "interpreter", "NVRTC"))
    assert device.type == "cpu" or "cuda:0 is" in checks["GPU"]["detail"]


def test_each_fault_is_named_and_the_rest_is_still_tried(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    home().mkdir()
    (home() / "store.sqlite").write_text("This is no database, although it is long enough for one.")
    status, checks = checked()
    assert status == 1 and checks["interpreter"]["works"]
    assert "no-such-compiler" in checks["C++ compiler"]["detail"]
    assert "cannot use the store" in checks["store"]["detail"]
    assert "optimize cannot run here" in CliRunner().invoke(app, ["doctor"]).stdout


def test_a_missing_extra_says_how_to_get_it(monkeypatch):
    requirements = ["torch>=2", 'pytest>=1; extra == "ray"', 'no-such-package; extra == "ray"']
    monkeypatch.setattr(checkup.metadata, "requires", lambda _: requirements)
    with pytest.raises(Exception, match=r"^no no-such-package: pip install 'kernelwright\[ray\]'"):
        checkup._extra("ray")


def test_every_extra_is_checked():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert {*checkup.EXTRAS, "dev"} == project["optional-dependencies"].keys()
