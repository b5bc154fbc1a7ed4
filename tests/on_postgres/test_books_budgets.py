from tests.books.test_budgets import *  # noqa: F403

# It makes a database for each example, and needs no SQL that the others do not.
del test_an_accounts_use_is_the_sum_of_its_childrens  # noqa: F821
