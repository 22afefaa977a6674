import pytest
from picture_driver import Driver


@pytest.fixture
def driver(programs, tmp_path):
    driver = Driver(programs, tmp_path)
    yield driver
    assert driver.process.communicate() == (b"", b""), "the libraries print nothing"
    assert driver.process.returncode == 0
