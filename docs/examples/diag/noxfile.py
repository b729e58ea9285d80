from hijax_testing import nox_sessions

nox_sessions(install=[".[test]"])
