from joulebook.io.backoff import backoff_s


def test_the_wait_doubles_up_to_its_ceiling_however_long_the_fault_lasts():
    assert [backoff_s(failures, 60, 400) for failures in range(1, 6)] == [60, 120, 240, 400, 400]
    assert backoff_s(10**9, 0.5, 30.0) == 30
