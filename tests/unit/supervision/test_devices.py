import pynvml
import pytest

from batchmill import InputError
from batchmill_worker.supervision import devices
from tests.support.probe import fake_nvml

A, B, C = "GPU-aaaa", "GPU-bbbb", "GPU-cccc"


@pytest.fixture
def pins(monkeypatch):
    def pins(choice, visible=None, names=("H100",) * 3, **environment):
        for name, function in fake_nvml.functions(names).items():
            monkeypatch.setattr(pynvml, name, function)
        if visible is not None:
            environment["CUDA_VISIBLE_DEVICES"] = visible
        groups = devices.select(choice, devices.survey(environment))
        return [[gpu.pin for gpu in group] for group in groups]

    return pins


@pytest.mark.parametrize(
    ("choice", "visible", "expected"),
    [
        ("1", None, [[B]]),
        ("2, 0", None, [[C, A]]),
        ("all", None, [[A], [B], [C]]),
        ("0", "2,1", [[C]]),
        ("all", "2,1", [[C], [B]]),
        ("all", "GPU-bb,GPU-aaaa", [[B], [A]]),
        ("all", "0,-1,1", [[A]]),
        ("all", "MIG-1234", [["MIG-1234"]]),
    ],
)
def test_numbers_count_the_visible_devices_and_pins_are_uuids(pins, choice, visible, expected):
    assert pins(choice, visible) == expected


def test_an_inherited_number_is_passed_on_where_cudas_order_may_differ(pins):
    mixed = ("T4", "H100")
    assert pins("0", "1", mixed) == [["1"]]
    assert pins("0", "1", mixed, CUDA_DEVICE_ORDER="PCI_BUS_ID") == [[B]]
    assert pins("1", None, mixed) == [[B]]


@pytest.mark.parametrize(
    ("choice", "visible", "message"),
    [
        ("3", None, "visible here: 0, 1, 2"),
        ("1", "2", "visible here: 0$"),
        ("0", "", "CUDA_VISIBLE_DEVICES='' hides every one"),
        ("all", "-1", "hides every one"),
        ("0,0", None, "twice"),
        ("first", None, "must be a number"),
    ],
)
def test_a_gpu_that_is_not_there_is_an_error(pins, choice, visible, message):
    with pytest.raises(InputError, match=message):
        pins(choice, visible)


def test_without_a_driver_the_error_gives_the_fix(monkeypatch):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    with pytest.raises(InputError, match="install the driver"):
        devices.select("0", devices.survey({}))
