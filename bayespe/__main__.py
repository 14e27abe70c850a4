import sys

from bayespe.cli import main

sys.exit(main())
