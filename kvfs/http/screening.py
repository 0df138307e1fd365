"""Checks the request on standard input, and prints what is wrong with it.

The parser holds the interpreter's lock for a tenth of a second on a body of millions of values.
No model could read such a body, so it is refused from this process, while the daemon's goes on.
"""

import pkgutil
import sys

from kvfs.errors import BadInput, describe

if __name__ == "__main__":
    try:
        pkgutil.resolve_name(sys.argv[1]).parse(sys.stdin.buffer.read())
    except BadInput as error:
        sys.stdout.buffer.write(describe(error).encode())
