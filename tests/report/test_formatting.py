import pytest
from hypothesis import given, strategies as st

from camber.report.charts import Axis
from camber.report.wording import number, printable

magnitudes = st.floats(1e-30, 1e30)


@given(magnitudes, st.sampled_from([1, -1]))
def test_a_number_keeps_its_digits(magnitude, sign):
    assert float(number(sign * magnitude).replace(",", "")) == pytest.approx(
        sign * magnitude, rel=5e-3, abs=0
    )


@given(st.lists(magnitudes, min_size=1, max_size=4), st.booleans())
def test_an_axis_covers_its_values_and_its_labels_are_true(values, log):
    axis = Axis.around(values, log=log)
    assert all(0 <= axis.percent(value) <= 100 for value in values)
    assert len(axis.ticks()) >= 2
    for percent, label in axis.ticks():
        assert axis.percent(float(label.replace("−", "-"))) == pytest.approx(percent, abs=0.02)


def test_a_terminal_gets_no_control_characters():
    assert printable("a\x1b[2Jb\nc") == "a?[2Jb c"
