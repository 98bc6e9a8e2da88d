"""What people type before they have read the manual works, or is told the line that does."""

import pytest
from support import DATA, cases, check_case


@pytest.mark.parametrize("case", cases("typed"), ids=lambda case: case["args"][0])
def test_typed_cases(cli, monkeypatch, case):
    monkeypatch.chdir(DATA / "typed")
    check_case(cli("table", *case["args"], "--json"), case)
