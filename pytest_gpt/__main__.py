import sys

from pytest_gpt.cli import main

sys.exit(main())
