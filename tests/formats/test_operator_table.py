from scripts import operator_table


def test_the_documented_operators_are_the_registered_ones():
    page = operator_table.PAGE.read_text()
    assert page == operator_table.refreshed(page), "run python -m scripts.operator_table"
