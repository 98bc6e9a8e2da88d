import pytest
from manual import NEED_FRAMEWORKS, check_page


@pytest.mark.parametrize("page", NEED_FRAMEWORKS, ids=lambda page: page.name)
def test_commands_print_what_the_page_shows(page, tmp_path):
    check_page(page, tmp_path)
