import pytest

from kernelwright.training.config import Evaluate
from kernelwright.training.grading import Grader
from kernelwright.training.team import Team


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.training.support import save_model

    return save_model(tmp_path_factory.mktemp("a model"))


@pytest.fixture
def data(tmp_path):
    from tests.training.support import write_data

    return write_data(tmp_path / "data")


@pytest.fixture
def given(model, data, tmp_path):
    return {"model": model, "data": data, "out": tmp_path / "out", "device": "cpu"}


@pytest.fixture(scope="session")
def graders(cpu_pool_and_home):
    """One per device for all tests, which remembers its verdicts."""
    started = {}

    def grader_on(device):
        if device.type not in started:
            config = Evaluate(model="", data=None, out=None)
            grader = started[device.type] = Grader(config, Team(str(device))).__enter__()
            if device.type == "cpu":
                grader._pool.close()
                grader._pool = cpu_pool_and_home[0]
        return started[device.type]

    yield grader_on
    if "cuda" in started:
        started["cuda"].__exit__()
