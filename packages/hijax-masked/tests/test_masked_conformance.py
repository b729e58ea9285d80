from hijax_testing import parametrize_with_checks


@parametrize_with_checks("masked")
def test_conformance(case, check):
    check(case)
