import os

import pytest

from kernelwright.judge.window import Window


def test_a_runner_cannot_shrink_it_even_under_condas_python(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    window = Window(4096, on_card=False)
    Window(4096, False, window.address).bytes[7] = 9
    assert window.bytes[7] == 9 and not os.get_inheritable(window._file)
    with pytest.raises(PermissionError):
        os.ftruncate(window._file, 1)
