"""The `art-geometry` command. It exits with 0, with 1 when a gate fails, or with 2 on an error."""

import sys
import traceback
from collections.abc import Sequence

from art_geometry.cli.arguments import parser
lazy from art_geometry.cli import commands  # so that --help does not wait for torch


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    try:
        return commands.run(args)
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        return 141
    except (ValueError, TypeError, OSError, ImportError, MemoryError, FloatingPointError) as error:
        print(traceback.format_exc() if args.traceback else f"art-geometry: error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    except Exception:
        traceback.print_exc()  # Python's own exit code for this is 1, which would read as a failed gate
    return 2
