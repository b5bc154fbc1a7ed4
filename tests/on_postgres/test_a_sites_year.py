import pytest

from tests import test_a_sites_year as year


@pytest.mark.slow
@pytest.mark.parametrize("seed", year.SEEDS[1::2])
def test_the_books_equal_a_clean_import_of_the_same_truth(seed, tmp_path, database_location):
    year.test_the_books_equal_a_clean_import_of_the_same_truth(seed + 1000, tmp_path, database_location)
