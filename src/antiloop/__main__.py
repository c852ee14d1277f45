import sys

from antiloop._cli import main

sys.exit(main())
