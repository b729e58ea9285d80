"""`python -m hijax_hub` is the `hijax-hub` command."""

import sys

from hijax_hub._run.cli import main

sys.exit(main())
