"""Text stays text in a spreadsheet, and numbers stay numbers."""

import pytest

from plait.pipelines.data.spreadsheets import without_formula


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\t1", "\r1", "＝A1"])
def test_a_formula_is_marked_as_text(text):
    assert without_formula(text) == f"'{text}"


@pytest.mark.parametrize("text", ["", "a=b", "-1", "-1.5e-3", "+.5", "-1,5", "007", "'=A1"])
def test_anything_else_is_left_alone(text):
    assert without_formula(text) == text
