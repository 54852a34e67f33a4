from dataclasses import replace

import pytest

from puna import UnsupportedError
from puna.backends import cpu
from puna.backends.cpu import dot_products
from puna.backends.cpu.target import choose, supported


def test_a_target_that_disagrees_with_the_reference_is_replaced_aloud(monkeypatch, caplog):
    wrong = dot_products.Stepwise(lambda total, w, x: dot_products.portable(total, w, x) + 1, signed=True)
    monkeypatch.setattr(cpu, "choose", lambda: replace(supported()[-1], name="faulty", dot=wrong))
    assert cpu.checked_target().name == "portable"
    assert "faulty kernels give wrong results" in caplog.text


def test_a_sound_target_is_kept_in_silence(caplog):
    assert cpu.checked_target().name == supported()[0].name
    assert not caplog.text


def test_a_target_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("PUNA_CPU", "abacus")
    with pytest.raises(UnsupportedError, match=r"abacus.*portable"):
        choose()
