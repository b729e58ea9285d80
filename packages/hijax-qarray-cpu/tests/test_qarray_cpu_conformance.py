from hijax_testing import parametrize_with_checks


@parametrize_with_checks("qarray-cpu")
def test_conformance(case, check):
    check(case)
