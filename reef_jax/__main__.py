import sys

from reef_jax.cli.main import main

sys.exit(main())
