from tests.books.test_invalidation import (  # noqa: F401
    database,
    test_days_are_cut_again_in_another_zone_and_back,
    test_days_without_charges_keep_their_sum_in_another_zone,
    test_pue_price_and_carbon_reach_the_idle_energy_of_days_without_charges,
)
