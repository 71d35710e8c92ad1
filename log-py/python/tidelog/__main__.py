"""The `tidelog` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's own handler would run only once the command had returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
