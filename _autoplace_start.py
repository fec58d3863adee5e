"""torch calls this at the end of its import, in every process. So it stands apart from the package, and is quick."""

import os
import sys


def start() -> None:
    if os.environ.get("AUTOPLACE"):
        try:
            import autoplace

            getattr(autoplace, "_load", lambda: None)()  # if the package is what imported torch, it goes on by itself
        except Exception as error:  # or `import torch` would fail
            print(f"autoplace: Nothing is paged in this process. {error}", file=sys.stderr)
