import sys

from cracks.cli import main

sys.exit(main())
